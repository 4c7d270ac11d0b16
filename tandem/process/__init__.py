"""The process around one tier: signals, the status port and the watchdog."""
