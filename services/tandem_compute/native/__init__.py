"""The C kernels, behind the same ops as the reference."""
