"""Reads images and videos, and chooses their frames. It is the same for every model."""
