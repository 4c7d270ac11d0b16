"""Reads videos with FFmpeg."""
