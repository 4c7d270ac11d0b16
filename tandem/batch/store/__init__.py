"""Writes a job's results, errors and settings, and reads them back to resume the job."""
