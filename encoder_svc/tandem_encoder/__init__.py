"""The encoder tier: it plans media and runs the vision tower. This package is not a public API.

Start reading at service/servicer.py.
"""
