"""The ops for CPUs, which call the C kernels in csrc/."""
