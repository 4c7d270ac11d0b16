"""Allocates the host memory that embeddings are received into."""

import asyncio
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from tandem_compute import capacity
from tandem_core.contract import GB

_MAX_PINNED_BYTES = 8 * GB
_MAX_PINNED_SHARE = 1 / 16  # Of the machine's memory.


class ReceiveBuffers:
    """For a GPU the memory is pinned, so that the engine can upload rows without copying them.

    torch rounds a pinned block up to a power of two. It keeps a freed block, and reuses it only for
    the same size. So this class counts the blocks, and uses ordinary memory beyond a limit.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes_left = 0
        if device.type == "cuda":
            self._bytes_left = min(
                _MAX_PINNED_BYTES, int(capacity.machine_bytes() * _MAX_PINNED_SHARE)
            )
        # One entry for each free block of a size. Any thread can append to a list without a lock.
        self._free: defaultdict[int, list[None]] = defaultdict(list)

    async def allocate(self, size: int) -> Tensor:
        """Returns `size` bytes, as uint8."""
        block = 1 << (size - 1).bit_length()
        if self._free[block]:
            self._free[block].pop()
        elif block <= self._bytes_left:
            self._bytes_left -= block
        else:
            # NumPy asks for huge pages, so new memory causes far fewer page faults than torch's.
            return torch.from_numpy(np.empty(size, np.uint8))
        # Pinning a new block takes milliseconds. The shield keeps the count right if the request
        # is cancelled before the thread starts.
        return await asyncio.shield(asyncio.to_thread(self._pin, size, block))

    def _pin(self, size: int, block: int) -> Tensor:
        # A thread's default device is GPU 0, and pinning memory would allocate on that GPU.
        with torch.cuda.device(self._device):
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        weakref.finalize(buffer.untyped_storage(), self._free[block].append, None)
        return buffer
