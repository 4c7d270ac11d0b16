"""The layouts in which checkpoints store quantised layers. Each becomes a `Packed` matrix."""
