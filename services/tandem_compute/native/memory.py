"""An allocator for packed weights, and for the activations of replayed steps."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_CACHE_LINE_BYTES = 64


class Arena:
    """A bump allocator on huge pages, which are faster to read sequentially than small pages."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self.rewind()

    def rewind(self) -> None:
        """Starts again at the beginning. New tensors then overlap the earlier ones."""
        self._slab, self._used = 0, 0

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        while self._slab < len(self._slabs) and self._used + size > len(self._slabs[self._slab]):
            self._slab, self._used = self._slab + 1, 0
        if self._slab == len(self._slabs):
            self._slabs.append(_huge_pages(max(size, _SLAB_BYTES)))
        taken = self._slabs[self._slab][self._used : self._used + size]
        self._used += math.ceil(size / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
        return taken.view(dtype).view(shape)


def _huge_pages(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
