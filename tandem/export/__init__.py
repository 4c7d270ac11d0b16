"""Exports a job's lines to other formats. Start reading at `api.export`."""
