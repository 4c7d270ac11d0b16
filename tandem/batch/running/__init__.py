"""Sends a job's rows to the server."""
