"""The gateway's traces, metrics and request log."""
