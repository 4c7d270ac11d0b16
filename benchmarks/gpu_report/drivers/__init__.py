"""Runs one part of Tandem for a stage: a tower, decoder steps, the engine or a server."""
