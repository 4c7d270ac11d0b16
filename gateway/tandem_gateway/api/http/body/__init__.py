"""Reads request bodies as they arrive."""
