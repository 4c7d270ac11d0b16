"""The parts of `benchmarks.race`."""
