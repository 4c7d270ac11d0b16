"""Decides which tokens each step computes, and who holds each KV cache block."""
