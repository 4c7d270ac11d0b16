"""Ops, their CPU kernels, and reading weights. Internal."""
