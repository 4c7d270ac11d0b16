"""Chooses each media item's frames and resolution, and builds its layout."""
