"""Linear layers and experts, with plain or 4-bit weights."""
