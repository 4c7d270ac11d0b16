"""Attention between the patches of a unit. Its memory is linear in the number of patches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tandem_compute.devices import to_device_async

# Queries, keys, values and the result are [windows, patches, heads, head_dim].
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
# Runs of equal windows, in patch order. Each is (number of windows, patches in a window).
Runs = tuple[tuple[int, int], ...]

# About a second of work on a CPU. Between calls, the tower reports progress and can be cancelled.
_SCORES_PER_CALL = 1 << 28


@dataclass(frozen=True)
class AttentionWindows:
    """Which patches attend to each other, and each patch's rotary embedding."""

    runs: Runs
    cos: Tensor  # [patches, rotated pairs]. Dim i pairs with dim i + pairs.
    sin: Tensor

    @classmethod
    def full(cls, patches: int) -> Self:
        """Every patch attends to every other, with no rotary embedding."""
        unrotated = torch.empty(patches, 0)
        return cls(((1, patches),), unrotated, unrotated)

    @cached_property
    def starts(self) -> Tensor:
        """Each window's first patch, and then the total. FlashAttention calls it cu_seqlens."""
        counts, patches = zip(*self.runs, strict=True)
        starts = np.cumsum([0, *np.repeat(patches, counts)], dtype=np.int32)
        return to_device_async(torch.from_numpy(starts), self.cos.device)

    def to(self, device: torch.device) -> Self:
        if device == self.cos.device:
            return self
        return replace(self, cos=self.cos.to(device), sin=self.sin.to(device))


class Attention:
    """Takes and returns [units, patches, heads, head_dim]. With no `kernel`, it uses torch's."""

    def __init__(self, kernel: Kernel | None) -> None:
        self._attend = _InWindows(kernel or _on_torch)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, windows: AttentionWindows
    ) -> Tensor:
        scores = sum(count * patches**2 for count, patches in windows.runs)
        heads = max(1, _SCORES_PER_CALL // scores)
        groups = zip(*(x.split(heads, dim=2) for x in (queries, keys, values)), strict=True)
        return concatenate([self._attend(*group, windows) for group in groups], dim=2)

    def for_transformers(
        self, module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        """Full attention, with the signature that transformers' AttentionInterface expects."""
        q, k, v = (x.transpose(1, 2).contiguous() for x in (queries, keys, values))
        return self(q, k, v, AttentionWindows.full(keys.shape[2])), None


class _InWindows(nn.Module):
    """This is a module so that the pipeline's forward hook runs after each call."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, windows: AttentionWindows
    ) -> Tensor:
        queries, keys = _rotate(queries, windows), _rotate(keys, windows)
        return attend_in_runs(queries, keys, values, windows.runs, self._kernel)


def _on_torch(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def attend_in_runs(
    queries: Tensor, keys: Tensor, values: Tensor, runs: Runs, kernel: Kernel = _on_torch
) -> Tensor:
    """Calls the kernel once for each run."""
    units, sizes = len(queries), [count * patches for count, patches in runs]
    parts = (x.split(sizes, dim=1) for x in (queries, keys, values))
    results = []
    for (_, patches), *run in zip(runs, *parts, strict=True):
        mixed = kernel(*(x.reshape(-1, patches, *x.shape[2:]) for x in run))
        results.append(mixed.reshape(units, -1, *mixed.shape[2:]))
    return concatenate(results, dim=1)


def _rotate(x: Tensor, windows: AttentionWindows) -> Tensor:
    if not windows.cos.shape[1]:
        return x
    cos, sin = windows.cos[:, None], windows.sin[:, None]  # float32, so the products are too.
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def concatenate(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
