"""Compares a server's answers with what transformers computes for the same conversations.

This package must not use the tiers' code for layouts, positions, pixels or tokenizers. A bug in
that code would then be on both sides of the comparison.
"""
