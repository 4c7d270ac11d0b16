"""Loads the vision tower, and runs it on decoded pixels."""
