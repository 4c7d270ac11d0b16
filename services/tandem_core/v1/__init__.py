"""Stubs generated from proto/tandem/v1 by `make stubs`."""
