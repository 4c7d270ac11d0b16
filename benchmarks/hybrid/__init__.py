"""Benchmarks of a model that has gated-delta layers between its attention layers."""
