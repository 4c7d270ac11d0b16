"""The cores, the host memory and the GPU memory that a process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")
# The files of cgroup v2, and then of v1.
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
_CPU_LIMITS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores() -> int:
    """The cores that this process may run on, or the container's CPU limit if that is lower."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none.
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for paths in _CPU_LIMITS:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / p).read_text() for p in paths).split())
            if quota > 0:  # Without a limit, the quota is "max" or -1.
                limits.append(math.ceil(quota / period))
    return min(limits)


def machine_bytes() -> int:
    """The machine's physical memory, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUP / path).read_text()))
    return min(limits)


def gpu_bytes_left(device: torch.device, share: float) -> int:
    """The bytes that this process can still allocate within `share` of the GPU's memory."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(share * total) - torch.cuda.memory_reserved(device))
