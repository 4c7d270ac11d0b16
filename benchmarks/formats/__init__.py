"""Quantised formats: their accuracy on real weights, and their speed and memory."""
