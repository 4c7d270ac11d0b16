"""Chooses the next token from the logits."""
