"""Reads images and animations with Pillow, and the pages of PDFs with PDFium."""
