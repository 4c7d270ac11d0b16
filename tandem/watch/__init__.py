"""Follows cameras and recordings, and writes a line for each window."""
