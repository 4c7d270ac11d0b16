"""Finds the windows in which nothing changes, and makes thumbnails, without a server."""
