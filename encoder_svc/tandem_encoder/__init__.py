"""The encoder tier: media to layouts, and layouts to embeddings. Internal."""
