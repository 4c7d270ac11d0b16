"""The host memory and the GPU memory that a process may use."""

import os

import torch

from tandem_core.runtime import cgroups


def machine_bytes() -> int:
    """The machine's physical memory, or the container's limit if that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.memory_limits()])


def gpu_bytes_left(device: torch.device, share: float) -> int:
    """The bytes that this process can still allocate within `share` of the GPU's memory."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(share * total) - torch.cuda.memory_reserved(device))
