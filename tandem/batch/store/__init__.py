"""The files that a job writes, and resuming from them."""
