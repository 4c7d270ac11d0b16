"""How much host memory and GPU memory a process may use."""

import os
from contextlib import suppress
from pathlib import Path

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_bytes() -> int:
    """The machine's physical memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def gpu_bytes_left(device: torch.device, share: float) -> int:
    """The bytes that this process can still allocate within `share` of the GPU's memory."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(share * total) - torch.cuda.memory_reserved(device))
