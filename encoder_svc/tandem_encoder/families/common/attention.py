"""Attention between the patches of a unit. Its memory is linear in the number of patches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tandem_compute.devices import to_device_async
from tandem_encoder.families.common.chain import Gather, Indices

# Queries, keys, values and the result are [windows, patches, heads, head_dim].
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
# Runs of equal windows, in patch order. Each is (number of windows, patches in a window).
Runs = tuple[tuple[int, int], ...]

# About a second of work on a CPU. Between calls, the tower reports progress and can be cancelled.
_SCORES_PER_CALL = 1 << 28


class Gathers:
    """The attention windows of a chain. A patch is a query in one, and may be a key in many."""

    def __init__(self, gathers: Iterable[Gather], device: torch.device) -> None:
        arrays = [indices for pair in gathers for indices in pair]
        flat = upload(np.concatenate([each.ravel() for each in arrays]), device)
        parts = flat.split_with_sizes([each.size for each in arrays])
        self._windows = [len(queries) for queries in arrays[::2]]
        self._queries, self._keys = parts[::2], parts[1::2]
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        self.scores = sum(queries.size * keys.shape[1] for queries, keys in pairs)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kernel: Kernel) -> Tensor:
        """Takes and returns [patches, heads, head_dim]."""
        out = queries.new_empty(queries.shape)
        for windows, *indices in zip(self._windows, self._queries, self._keys, strict=True):
            of_queries, of_keys = (each.to(out.device) for each in indices)
            inputs = (queries, of_queries), (keys, of_keys), (values, of_keys)
            mixed = kernel(*(x.index_select(0, at).unflatten(0, (windows, -1)) for x, at in inputs))
            out.index_copy_(0, of_queries, mixed.flatten(0, 1))
        return out


@dataclass(frozen=True)
class AttentionWindows:
    """Which patches attend to each other, and each patch's rotary embedding."""

    runs: Runs
    cos: Tensor  # [patches, rotated pairs]. Dim i pairs with dim i + pairs.
    sin: Tensor
    gathers: Gathers | None = None  # A chain has these in place of runs.

    @classmethod
    def full(cls, patches: int) -> Self:
        """Every patch attends to every other, with no rotary embedding."""
        unrotated = torch.empty(patches, 0)
        return cls(((1, patches),), unrotated, unrotated)

    @classmethod
    def gathered(cls, gathers: Iterable[Gather], device: torch.device) -> Self:
        """A chain's windows, with no rotary embedding."""
        return replace(cls.full(0), runs=(), gathers=Gathers(gathers, device))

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
        self._attend = _InWindows(kernel or on_torch)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, windows: AttentionWindows
    ) -> Tensor:
        scores = sum(count * patches**2 for count, patches in windows.runs)
        scores = windows.gathers.scores if windows.gathers else scores
        heads = max(1, _SCORES_PER_CALL // scores)
        groups = zip(*(x.split(heads, dim=2) for x in (queries, keys, values)), strict=True)
        return concatenate([self._attend(*group, windows) for group in groups], dim=2)

    def for_transformers(
        self, module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **more: Any
    ) -> tuple[Tensor, None]:
        """Has the signature that AttentionInterface expects. Without `windows`, it is full."""
        q, k, v = (x.transpose(1, 2).contiguous() for x in (queries, keys, values))
        return self(q, k, v, more.get("windows") or AttentionWindows.full(keys.shape[2])), None


class _InWindows(nn.Module):
    """This is a module so that the pipeline's forward hook runs after each call."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, windows: AttentionWindows
    ) -> Tensor:
        queries, keys = _rotate(queries, windows), _rotate(keys, windows)
        if windows.gathers:
            return windows.gathers.attend(queries[0], keys[0], values[0], self._kernel)[None]
        return attend_in_runs(queries, keys, values, windows.runs, self._kernel)


def on_torch(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def attend_in_runs(
    queries: Tensor, keys: Tensor, values: Tensor, runs: Runs, kernel: Kernel = on_torch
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


def upload(indices: Indices, device: torch.device) -> Tensor:
    return to_device_async(torch.from_numpy(indices), device)


def concatenate(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
