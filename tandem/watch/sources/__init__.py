"""Follows cameras, files and folders, and cuts them into windows."""
