"""How much memory there is to plan with."""

import os
from contextlib import suppress
from pathlib import Path

import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def machine_bytes() -> int:
    """Or the container's, if that has less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def gpu_bytes_left(device: torch.device, share: float) -> int:
    """What this process may still take, if it is to keep to its share of the card."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(share * total) - torch.cuda.memory_reserved(device))
