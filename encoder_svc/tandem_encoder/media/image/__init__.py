"""Reads images and animations with Pillow."""
