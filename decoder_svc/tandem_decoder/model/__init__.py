"""The language model: one set of layers, and each family's config for them."""
