"""Starts all tiers on this machine, for `tandem serve` and `tandem.launch`."""
