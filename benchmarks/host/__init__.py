"""Measures the host's CPU time on a GPU's code path, without a GPU."""
