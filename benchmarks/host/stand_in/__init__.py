"""A stand-in for a GPU. It takes the floor's time and computes nothing.

It replaces `torch.cuda`, CUDA tensors and Triton's driver. Tandem has no code for it.

- The device is one queue. A launch returns at once. Reading a result, or waiting for an event,
  sleeps without the GIL until the earlier work is done. Sampled tokens are random words.
- A step's floor comes from its rows and contexts, at 3.0 TB/s and 798 TFLOP/s. The step's kernels
  share that time, and none starts before its launch. Real kernels are slower, which leaves the host
  more time.
- Each call costs the host some time, which is counted. On a 2.6 GHz Xeon, a torch op costs 5 µs,
  and a Triton launch 10 µs or more, because Triton's own argument binding runs. A graph's replay is
  one call. Nothing is charged for the CUDA driver, for cuBLAS's choice of kernel or for PCIe.
- The stand-in's other work is not counted. It finds the result's shape for each new call, and fills
  the results that the host reads. The device's clock stops meanwhile.
- The tiers and the clients share the machine's cores. With few cores, the device is also idle while
  the engine waits for one.
"""
