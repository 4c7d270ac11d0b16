"""Reads a job's rows from a folder or a manifest."""
