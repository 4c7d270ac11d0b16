"""The parts of `benchmarks.race`, which compares Tandem with other backends."""
