"""The ops on Triton kernels. Nothing imports this package unless it is to compute with them."""
