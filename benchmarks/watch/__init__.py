"""Benchmarks of `tandem watch`."""
