"""A request's images and videos: inline bytes, uploaded files and URLs."""
