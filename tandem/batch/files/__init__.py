"""Finds the files that rows name, and makes them readable on this machine."""
