"""The language model: shared layers, and each family's entry onto them."""
