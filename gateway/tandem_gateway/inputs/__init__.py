"""Checks a request, and builds its prompt and its sampling parameters."""
