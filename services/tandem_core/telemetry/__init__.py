"""Metrics and tracing for all tiers."""
