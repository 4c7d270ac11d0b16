"""The requests that a run sends."""
