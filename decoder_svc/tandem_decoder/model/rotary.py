"""From positions to the cosines and sines that turn queries and keys."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tandem_decoder.model.architecture import Architecture
from tandem_decoder.scheduling.prompt import Position


class Rotary:
    def __init__(self, arch: Architecture) -> None:
        self._rope, self._context = arch.rope, arch.context
        self._axes = np.array(arch.rope.axes)
        self._usual = self._frequencies(arch.rope.theta)

    def __call__(
        self, positions: Sequence[Position], lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Each is [rows, pairs]. A row's length is its sequence's when it first had that token."""
        frequencies = self._usual
        if max(lengths) > self._context:
            stretched = {n: self._frequencies(self._theta_at(n)) for n in set(lengths)}
            frequencies = np.stack([stretched[length] for length in lengths])
        # Angles are float32, as in training. The rest is numpy's, since torch's cosine can give
        # other bits in another place in a tensor.
        angles = np.array(positions, np.float32)[:, self._axes] * frequencies
        cos, sin = (turn(angles, dtype=np.float64) for turn in (np.cos, np.sin))
        return _as_tensor(cos), _as_tensor(sin)

    def _theta_at(self, length: int) -> float:
        stretch, dims = self._rope.stretch, 2 * len(self._axes)
        growth = max(1, stretch * length / self._context - stretch + 1)
        return float(self._rope.theta * growth ** (dims / (dims - 2)))

    def _frequencies(self, theta: float) -> np.ndarray:
        pairs = len(self._axes)
        return np.asarray((1 / theta ** (torch.arange(pairs) / pairs)).tolist(), np.float32)


def _as_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
