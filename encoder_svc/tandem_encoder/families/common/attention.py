"""Attention among the patches of a unit, in memory that grows with their number, not its square."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

# All four are [windows, patches, heads, head_dim].
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]

# About a second on a CPU. Between calls, the tower shows progress and can be abandoned.
_SCORES_PER_CALL = 1 << 28


@dataclass(frozen=True)
class AttentionWindows:
    """Which patches of a unit attend to each other, and how each one is rotated."""

    # In the order of the patches: so many windows, of so many patches each.
    windows: tuple[tuple[int, int], ...]
    cos: Tensor  # [patches, rotated pairs]. Dim i pairs with dim i + pairs.
    sin: Tensor

    @classmethod
    def everywhere(cls, patches: int) -> Self:
        unrotated = torch.empty(patches, 0)
        return cls(((1, patches),), unrotated, unrotated)

    def to(self, device: torch.device) -> Self:
        if self.cos.device == device:
            return self
        return replace(self, cos=self.cos.to(device), sin=self.sin.to(device))


class Attention:
    """Takes and gives [units, patches, heads, head_dim]. `kernel` is None for torch's own."""

    def __init__(self, kernel: Kernel | None) -> None:
        self._attend = _InWindows(kernel or _on_torch)
        self._everywhere = AttentionWindows.everywhere(0)

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, reach: AttentionWindows
    ) -> Tensor:
        scores = sum(count * patches**2 for count, patches in reach.windows)
        heads = max(1, _SCORES_PER_CALL // scores)
        groups = zip(*(x.split(heads, dim=2) for x in (queries, keys, values)), strict=True)
        return _joined([self._attend(*group, reach) for group in groups], dim=2)

    def for_transformers(
        self, module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        """As an AttentionInterface, for towers in which every patch attends to every other."""
        if len(self._everywhere.cos) != keys.shape[2]:
            self._everywhere = AttentionWindows.everywhere(keys.shape[2])
        q, k, v = (x.transpose(1, 2).contiguous() for x in (queries, keys, values))
        return self(q, k, v, self._everywhere), None


class _InWindows(nn.Module):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, reach: AttentionWindows
    ) -> Tensor:
        units, sizes = len(queries), [count * patches for count, patches in reach.windows]
        runs = (
            x.split(sizes, dim=1) for x in (_rotate(queries, reach), _rotate(keys, reach), values)
        )
        results = []
        for (_, patches), *run in zip(reach.windows, *runs, strict=True):
            mixed = self._kernel(*(x.reshape(-1, patches, *x.shape[2:]) for x in run))
            results.append(mixed.reshape(units, -1, *mixed.shape[2:]))
        return _joined(results, dim=1)


def _on_torch(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def _rotate(x: Tensor, reach: AttentionWindows) -> Tensor:
    if not reach.cos.shape[1]:
        return x
    cos, sin = reach.cos[:, None], reach.sin[:, None]  # In float32, and so are the products.
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
