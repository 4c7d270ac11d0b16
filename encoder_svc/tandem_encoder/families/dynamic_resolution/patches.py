"""The patches of a tower call: all its pictures, one after another, each grouped by cell."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch import Tensor
from torch.nn import functional

from tandem_encoder.families.common.attention import Runs, concatenate, upload
from tandem_encoder.families.common.chain import Chain, Indices, patches_of


@dataclass(frozen=True, slots=True)
class Patches:
    """A picture's cells, and the patches in a cell, are row-major."""

    grids: tuple[tuple[int, int], ...]  # Each picture's height and width, in patches.
    merge: int  # Patches along a side of a cell.
    chain: Chain | None = None  # Its frames have one grid, and only the cells that run are here.

    @property
    def counts(self) -> list[int]:
        return [height * width for height, width in self.grids]

    @property
    def coordinates(self) -> Indices:
        """Each patch's row and column in its picture."""
        pictures = (np.divmod(self._order(*grid), grid[1]) for grid in self.grids)
        return np.concatenate([np.stack(picture, axis=1) for picture in pictures])

    @property
    def whole_pictures(self) -> Runs:
        return _runs_of(self.counts)

    def in_windows(self, side: int) -> tuple[Indices, Runs]:
        """Returns an order of the cells that keeps each window of `side` cells together."""
        orders, sizes, first = [], [], 0
        for height, width in self.grids:
            rows, columns = np.indices((height // self.merge, width // self.merge)) // side
            window = (rows * width + columns).ravel()
            cells = np.bincount(window)
            # Windows at the edges are smaller. Sort them by size, so that each size is one run.
            orders.append(first + np.lexsort((window, cells[window])))
            sizes += (np.sort(cells[cells > 0]) * self.merge**2).tolist()
            first += len(window)
        return np.concatenate(orders), _runs_of(sizes)

    def interpolate(self, table: Tensor, mode: str, *, align_corners: bool) -> Tensor:
        """Stretches a square position embedding table over each picture. A row for each patch."""
        side = math.isqrt(len(table))
        square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        rows = {}
        for grid in set(self.grids):
            stretched = functional.interpolate(square, grid, mode=mode, align_corners=align_corners)
            order = upload(self._order(*grid), table.device)
            rows[grid] = stretched[0].flatten(1).T.index_select(0, order).to(table.dtype)
        return concatenate([rows[grid] for grid in self.grids], dim=0)

    def _order(self, height: int, width: int) -> Indices:
        """For each patch of a picture, its row-major index in that picture."""
        cells = height // self.merge, self.merge, width // self.merge, self.merge
        order = np.arange(height * width).reshape(cells).transpose(0, 2, 1, 3).ravel()
        return order[patches_of(self.chain.places, self.merge**2)] if self.chain else order


def _runs_of(sizes: Iterable[int]) -> Runs:
    return tuple((len(list(equal)), size) for size, equal in groupby(sizes))
