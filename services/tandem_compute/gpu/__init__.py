"""The ops on Triton kernels. Nothing imports this package unless it is to compute with them."""

# Here, so that a program can look for it in a log without importing torch.
LATE_COMPILATION = "The warm-up missed a kernel, so this step waits for Triton to compile it"
