"""A key frame and the frames after it, of which the tower runs only the cells that changed.

A cell is the smallest square that a tower can run or leave out. The tower gets all the cells of a
chain in one call. A cell attends to its own frame, in which each still cell is the latest one that
ran in that place. So no keys or values are kept between calls, or between layers.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tandem_encoder.media.preprocessing import Masks, PixelSpec

Indices = NDArray[np.int64]
# Windows of one shape: [windows, queries] and [windows, keys], as indices of the chain's patches.
Gather = tuple[Indices, Indices]


@dataclass(frozen=True, eq=False)
class Chain:
    """The cells that run are in the order of their units, and row-major in each unit."""

    specs: tuple[PixelSpec, ...]
    masks: Masks  # All cells of the first unit run.

    @cached_property
    def identity(self) -> bytes:
        """It covers later units too, because the size of a call can change how torch rounds."""
        described = repr(([spec.identity for spec in self.specs], self.masks.shape)).encode()
        return hashlib.sha256(described + self.masks.tobytes()).digest()

    @property
    def places(self) -> Indices:
        """For each cell that runs, its row-major index in a frame."""
        return self.masks.reshape(len(self.masks), -1).nonzero()[1]

    @property
    def sources(self) -> Indices:
        """[units, cells of a frame]. The index, among the cells that run, of the latest there."""
        masks = self.masks.reshape(len(self.masks), -1)
        return np.maximum.accumulate(np.where(masks, masks.cumsum().reshape(masks.shape) - 1, 0))

    def gathers(self, patches_per_cell: int, window: int = 0) -> Iterator[Gather]:
        """The queries and keys of each attention window of `window` cells a side, or each frame."""
        _, rows, columns = self.masks.shape
        side, grid = window or max(rows, columns), np.arange(rows * columns).reshape(rows, columns)
        windows = [
            grid[top : top + side, left : left + side].ravel()
            for top in range(0, rows, side)
            for left in range(0, columns, side)
        ]
        by_shape: defaultdict[tuple[int, int], list[Sequence[Indices]]] = defaultdict(list)
        for mask, sources in zip(self.masks, self.sources, strict=True):
            for cells in windows:
                keys = sources[cells]
                if len(queries := keys[mask.ravel()[cells]]):
                    by_shape[len(queries), len(keys)].append((queries, keys))
        for (_, size), pairs in by_shape.items():
            count = grid.size // size  # A gather copies no more keys than one frame has.
            for first in range(0, len(pairs), count):
                queries, keys = map(np.stack, zip(*pairs[first : first + count], strict=True))
                yield patches_of(queries, patches_per_cell), patches_of(keys, patches_per_cell)


def patches_of(cells: Indices, patches_per_cell: int) -> Indices:
    """Replaces each index in the last dimension with those of the cell's patches."""
    patches = cells[..., None] * patches_per_cell + np.arange(patches_per_cell)
    return patches.reshape(*cells.shape[:-1], -1)
