"""Benchmarks. This file stops an installed package named `benchmarks` from shadowing them."""
