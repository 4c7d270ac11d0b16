"""Decides which tokens each step computes, and which KV cache blocks each sequence uses."""
