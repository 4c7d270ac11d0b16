"""Loads the model on each rank, and runs a step on it."""
