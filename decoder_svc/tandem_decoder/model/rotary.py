"""Computes the cosines and sines of rotary position embeddings (RoPE)."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem_decoder.model.architecture import Architecture
from tandem_decoder.scheduling.prompt import Positions

Floats = NDArray[np.float32]

# Looking up a prefill's angles is much faster than computing them. This many take about 16 MB.
_MAX_TABLE_POSITIONS = 32768


class Rotary:
    def __init__(self, arch: Architecture) -> None:
        self._rope, self._context = arch.rope, arch.context
        self._axes = np.array(arch.rope.axes)
        self._unscaled = self._frequencies(arch.rope.theta)

    def __call__(self, positions: Positions, lengths: NDArray[np.integer]) -> tuple[Tensor, Tensor]:
        """Returns cos and sin, each of shape [rows, pairs].

        `lengths` is for dynamic scaling: the sequence's length when each row's token joined it.
        """
        if lengths.max() > self._context:
            distinct, index_of_row = np.unique(lengths, return_inverse=True)
            scaled = np.stack([self._frequencies(self._theta_at(n)) for n in distinct.tolist()])
            cos, sin = _cos_and_sin(positions[:, self._axes], scaled[index_of_row])
        elif positions.max() >= self._table.shape[1]:
            cos, sin = _cos_and_sin(positions[:, self._axes], self._unscaled)
        else:
            cos, sin = self._look_up(positions)
        return torch.from_numpy(cos), torch.from_numpy(sin)

    @cached_property
    def _table(self) -> Floats:
        count = min(self._context, _MAX_TABLE_POSITIONS)
        return _cos_and_sin(np.arange(count)[:, None], self._unscaled)

    def _look_up(self, positions: Positions) -> Floats:
        values = self._table.take(positions[:, 0], axis=1)
        for axis in range(1, positions.shape[1]):
            # A text token has the same position on all axes.
            if (positions[:, axis] != positions[:, 0]).any():
                on_axis = self._table.take(positions[:, axis], axis=1)
                np.copyto(values, on_axis, where=self._axes == axis)
        return values

    def _theta_at(self, length: int) -> float:
        factor, dims = self._rope.scaling_factor, 2 * len(self._axes)
        growth = max(1, factor * length / self._context - factor + 1)
        return float(self._rope.theta * growth ** (dims / (dims - 2)))

    def _frequencies(self, theta: float) -> Floats:
        pairs = len(self._axes)
        return np.asarray((1 / theta ** (torch.arange(pairs) / pairs)).tolist(), np.float32)


def _cos_and_sin(positions: Positions, frequencies: Floats) -> Floats:
    """Returns [2, rows, pairs]."""
    # Angles are float32, as in training. numpy computes the cosines, because the last bits of
    # torch's result depend on where a value is in the tensor.
    angles = positions.astype(np.float32) * frequencies
    both = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
    return np.array(both, np.float32, order="C")
