"""Computes the cosines and sines of rotary position embeddings (RoPE)."""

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
        self._unscaled = self._frequencies(arch.rope.theta)

    def __call__(
        self, positions: Sequence[Position], lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Returns cos and sin, each of shape [rows, pairs].

        `lengths` is for dynamic scaling: the sequence's length when each row's token joined it.
        """
        frequencies = self._unscaled
        if max(lengths) > self._context:
            scaled = {n: self._frequencies(self._theta_at(n)) for n in set(lengths)}
            frequencies = np.stack([scaled[length] for length in lengths])
        # Angles are float32, as in training. numpy computes the cosines, because the last bits of
        # torch's result depend on where a value is in the tensor.
        angles = np.array(positions, np.float32)[:, self._axes] * frequencies
        cos, sin = np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)
        return _as_tensor(cos), _as_tensor(sin)

    def _theta_at(self, length: int) -> float:
        factor, dims = self._rope.scaling_factor, 2 * len(self._axes)
        growth = max(1, factor * length / self._context - factor + 1)
        return float(self._rope.theta * growth ** (dims / (dims - 2)))

    def _frequencies(self, theta: float) -> np.ndarray:
        pairs = len(self._axes)
        return np.asarray((1 / theta ** (torch.arange(pairs) / pairs)).tolist(), np.float32)


def _as_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))
