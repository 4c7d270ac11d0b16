"""The memory use of an encoder or a decoder, on the host and on its GPUs."""

from collections.abc import Callable

import torch

from tandem_core.runtime import memory
from tandem_core.v1.replica_pb2 import PeakMemory


def peak_memory() -> PeakMemory:
    gpu_bytes = _on_all_gpus(torch.cuda.max_memory_reserved)
    return PeakMemory(resident_bytes=memory.peak_resident_bytes(), gpu_bytes=gpu_bytes)


def readings() -> dict[str, float]:
    return memory.readings() | {
        "gpu": _on_all_gpus(torch.cuda.memory_reserved),
        "peak_gpu": _on_all_gpus(torch.cuda.max_memory_reserved),
    }


def _on_all_gpus(read: Callable[[int], int]) -> int:
    """Sums a counter of torch's allocator. It neither synchronises nor initialises CUDA."""
    return sum(map(read, range(torch.cuda.device_count()))) if torch.cuda.is_initialized() else 0
