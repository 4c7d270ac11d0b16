"""The few ops that model code is written against. Activations are [rows, width] in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, Self

import torch
from torch import Tensor

from tandem_core.contract import BLOCK_TOKENS


class Activation(IntEnum):
    IDENTITY = 0
    SWIGLU = 1  # The weight is the gate's rows, then as many for the up projection.
    GELU_TANH = 2


@dataclass(frozen=True, slots=True)
class LayerCache:
    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK_TOKENS]
    values: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]

    @classmethod
    def allocate(cls, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Self:
        # Left unwritten, so that a block costs no memory until it is used.
        keys = torch.empty(blocks, kv_heads, head_dim, BLOCK_TOKENS, dtype=dtype)
        return cls(keys, torch.empty(blocks, kv_heads, BLOCK_TOKENS, head_dim, dtype=dtype))


@dataclass(frozen=True, slots=True)
class Extent:
    """Tokens [start, end) of the sequence that is stored in `blocks`."""

    start: int
    end: int
    blocks: Sequence[int]


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row of a step stands in its sequence. A sequence's rows are adjacent."""

    slots: Tensor  # Its place in the cache: block * BLOCK_TOKENS + offset.
    visible: Tensor  # How many tokens of its sequence it attends to.
    table_starts: Tensor  # Where its sequence's blocks begin in `tables`.
    tables: Tensor
    cos: Tensor  # [rows, rotated pairs]
    sin: Tensor
    sequences: int

    @classmethod
    def of(
        cls, extents: Sequence[Extent], cos: Tensor, sin: Tensor, *, causal: bool = True
    ) -> Self:
        slots: list[int] = []
        visible: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        for extent in extents:
            for index in range(extent.start, extent.end):
                block, offset = divmod(index, BLOCK_TOKENS)
                slots.append(extent.blocks[block] * BLOCK_TOKENS + offset)
                visible.append(index + 1 if causal else extent.end)
                table_starts.append(len(tables))
            tables += extent.blocks
        per_row = torch.tensor([slots, visible, table_starts], dtype=torch.int32)
        blocks = torch.tensor(tables, dtype=torch.int32)
        return cls(per_row[0], per_row[1], per_row[2], blocks, cos, sin, len(extents))


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """activation(x W^T + bias) + residual"""


Forward = Callable[[Tensor, Batch], Tensor]


class Ops(Protocol):
    name: str
    multiplies_bf16: bool  # Whether bf16 weights make many rows faster too, and not just few.

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        """Makes a layer from an [outputs, inputs] weight, which keeps its precision."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """Rotates the queries and keys, stores the keys and values, and attends to the cache."""

    def compile(self, forward: Forward) -> Forward:
        """An equal function that may record its ops once and replay them.

        So `forward` must compute with ops alone, and a result lasts only until the next call.
        """
