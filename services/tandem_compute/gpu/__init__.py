"""The ops for GPUs, as Triton kernels. CPU tiers never import this package."""

# Defined here, so that a program can search a log for it without importing torch.
LATE_COMPILATION = "The warm-up missed a kernel, so this step waits for Triton to compile it"
