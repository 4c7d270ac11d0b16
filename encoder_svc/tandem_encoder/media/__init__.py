"""Reads images and videos, and chooses their frames. Nothing here knows a model."""
