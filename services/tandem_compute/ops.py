"""The interface between model code and kernels. Activations are [rows, width].

A row is one token. reference.py implements the ops in torch, native/ in C, and gpu/ in Triton.
Activations are float32 on a CPU. On a GPU, those within a sublayer are in the model's dtype. The
residual stream, all sums and the logits are float32 everywhere.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem_compute.matrices import Matrix
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.state_slots import NO_STATE, StateSlots

STATE_FIELDS = 4  # The columns of Batch.states.


class Activation(IntEnum):
    IDENTITY = 0
    SWIGLU = 1  # The weight has the gate projection's rows, and then the up projection's.
    GELU_TANH = 2


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's paged KV cache."""

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK_TOKENS]
    values: Tensor  # [blocks, kv_heads, BLOCK_TOKENS, head_dim]
    # Only for int8: [blocks, kv_heads, 2, BLOCK_TOKENS], the scales of each token's key and value.
    # A scale is max(abs(x)) / 127 over the head's dims.
    scales: Tensor | None = None

    @classmethod
    def allocate(
        cls,
        blocks: int,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> Self:
        # Uninitialised, so that a block takes no physical memory until it is used.
        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(blocks, kv_heads, *shape, dtype=dtype, device=device)

        scales = empty(2, BLOCK_TOKENS, dtype=torch.float32) if dtype == torch.int8 else None
        return cls(empty(head_dim, BLOCK_TOKENS), empty(BLOCK_TOKENS, head_dim), scales)

    @staticmethod
    def token_bytes(kv_heads: int, head_dim: int, dtype: torch.dtype) -> int:
        scale_bytes = torch.float32.itemsize if dtype == torch.int8 else 0
        return 2 * kv_heads * (head_dim * dtype.itemsize + scale_bytes)


class DeltaShape(NamedTuple):
    """One rank's heads of a gated-delta layer. Adjacent value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # The width of the convolution.

    @property
    def channels(self) -> int:
        """The width of the queries, the keys and the values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, slots=True)
class StateCache:
    """One gated-delta layer's states, in float32. A slot holds a sequence's after some token."""

    matrices: Tensor  # [slots, value_heads, key_dim, value_dim]
    history: Tensor  # [slots, taps - 1, channels] The convolution's last inputs, oldest first.

    @classmethod
    def allocate(cls, slots: int, shape: DeltaShape, device: torch.device | None = None) -> Self:
        # Uninitialised, as a LayerCache is. A sequence's first token reads no slot.
        return cls(
            torch.empty(slots, shape.value_heads, shape.key_dim, shape.value_dim, device=device),
            torch.empty(slots, shape.taps - 1, shape.channels, device=device),
        )

    @staticmethod
    def slot_bytes(shape: DeltaShape) -> int:
        matrices = shape.value_heads * shape.key_dim * shape.value_dim
        return (matrices + (shape.taps - 1) * shape.channels) * torch.float32.itemsize


@dataclass(frozen=True, slots=True)
class DeltaLayer:
    """A gated-delta layer's small weights, in float32 on the device."""

    shape: DeltaShape
    convolution: Tensor  # [taps, channels] The last tap multiplies the row itself.
    decay_rates: Tensor  # [value_heads] exp(A_log)
    step_bias: Tensor  # [value_heads] dt_bias
    norm: Tensor  # [value_dim]
    epsilon: float


class DeltaInputs(NamedTuple):
    """A gated-delta layer's projections. Each may be some columns of a wider tensor."""

    qkv: Tensor  # [rows, channels] All queries, then all keys, then all values.
    z: Tensor  # [rows, value_heads * value_dim] The result is multiplied by silu(z).
    b: Tensor  # [rows, value_heads] A row is written to the state with the strength sigmoid(b).
    a: Tensor  # [rows, value_heads] The state decays by exp(-rate * softplus(a + step_bias)).


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """QK norm: an RMSNorm over each head of the queries and the keys, before RoPE."""

    queries: Tensor  # [head_dim]
    keys: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Routing:
    """Top-k routing for a mixture of experts. A row's scores are sigmoid(router logits).

    A row goes to the `chosen` experts with the highest score + bias. In a tie the lower index wins.
    An expert's weight is its score * `scale`. If `normalises`, the chosen scores sum to 1 first.
    """

    bias: Tensor  # [experts]
    chosen: int
    normalises: bool
    scale: float
    softmax: bool = False  # Whether the scores are softmax(router logits) instead.


@dataclass(slots=True)  # Not frozen, because every step makes many, and that would be slower.
class Extent:
    """One sequence's tokens [start, end) in a step. `blocks` is the sequence's block table."""

    start: int
    end: int
    blocks: Sequence[int]
    state: StateSlots | None = None  # A model with gated-delta layers needs it.


def token_indices(extents: Sequence[Extent]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns each row's index within its sequence, and each extent's number of rows."""
    ends = np.array([extent.end for extent in extents], np.int32)
    counts = ends - np.array([extent.start for extent in extents], np.int32)
    shifts = (ends - counts.cumsum(dtype=np.int32)).repeat(counts)
    return shifts + np.arange(len(shifts), dtype=np.int32), counts


def _state_tables(extents: Sequence[Extent], rows: int) -> dict[str, Tensor]:
    states, saves, row = array("i"), np.full(rows, NO_STATE, np.int32), 0
    for extent in extents:
        assert extent.state is not None
        end_row = row + extent.end - extent.start
        states.extend((row, end_row, extent.state.source, extent.state.own))
        for tokens, slot in extent.state.saves:
            if not extent.start < tokens <= extent.end:
                raise ValueError(f"The state after {tokens} tokens is not computed in this step.")
            saves[row + tokens - extent.start - 1] = slot
        row = end_row
    return {
        "states": torch.from_numpy(np.array(states).reshape(-1, STATE_FIELDS)),
        "saves": torch.from_numpy(saves),
    }


@dataclass(frozen=True, slots=True)
class Batch:
    """Attention metadata for one step. The rows of a sequence are adjacent."""

    slots: Tensor  # [rows] The KV cache slot: block * BLOCK_TOKENS + offset.
    visible: Tensor  # [rows] The context length, including the row itself.
    table_starts: Tensor  # [rows] The index in `tables` of the sequence's first block.
    tables: Tensor  # The block tables of all sequences, concatenated.
    cos: Tensor  # [rows, rotated pairs]
    sin: Tensor
    row_counts: tuple[int, ...]  # The number of rows of each sequence.
    # Only if the extents have StateSlots. [sequences, 4]: first row, end row, source and own.
    states: Tensor | None = field(default=None, kw_only=True)
    # [rows] The slot that also gets the state after the row, or NO_STATE.
    saves: Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, extents: Sequence[Extent], cos: Tensor, sin: Tensor) -> Self:
        blocks, first_blocks = array("i"), []
        for extent in extents:
            first_blocks.append(len(blocks))
            blocks.extend(extent.blocks)  # This is one memory copy, if they are an array too.
        tables = np.array(blocks)
        indices, row_counts = token_indices(extents)
        table_starts = np.array(first_blocks, np.int32).repeat(row_counts)
        slots = tables[table_starts + indices // BLOCK_TOKENS] * BLOCK_TOKENS
        slots += indices % BLOCK_TOKENS
        return cls(
            torch.from_numpy(slots),
            torch.from_numpy(indices + 1),
            torch.from_numpy(table_starts),
            torch.from_numpy(tables),
            cos,
            sin,
            tuple(row_counts.tolist()),
            **(_state_tables(extents, len(slots)) if extents and extents[0].state else {}),
        )

    @property
    def sequences(self) -> int:
        return len(self.row_counts)


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """activation(x W^T + bias) + residual"""


class Experts(Protocol):
    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None) -> Tensor:
        """residual + the weighted sum of down(swiglu(gate_up(x))) over each row's experts"""


Lookup = Callable[[Tensor], Tensor]  # An embedding lookup: token ids to float32 rows.


class Forward(Protocol):
    def __call__(self, x: Tensor, batch: Batch, /, *deeper_planes: Tensor) -> Tensor:
        """Runs all layers. Deeper planes have the shape of `x`. Leaving them out means zeros."""


class Ops(Protocol):
    """A compute backend. Callers pass weights on the host, and all other tensors on `device`."""

    name: str
    device: torch.device

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
        *,
        rounds: bool = False,
    ) -> Linear:
        """Makes a linear layer from an [outputs, inputs] weight of any supported dtype.

        Its result is float32. With `rounds`, a GPU rounds it to the model's dtype.
        """

    def table(self, weight: Tensor) -> tuple[Lookup, Linear]:
        """Makes an embedding lookup and an LM head that are tied to one copy of the weight."""

    def experts(self, routing: Routing, weights: Iterable[tuple[Matrix, Matrix]]) -> Experts:
        """`weights` yields each expert's (gate_up, down) lazily, to limit peak memory."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        """norm(x) * weight + residual"""

    def place(self, batch: Batch) -> Batch:
        """Moves a batch that was built on the host to `device`, for `attention`."""

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        """Applies RoPE, writes the keys and values to the cache, and runs paged attention."""

    def gated_delta(
        self, inputs: DeltaInputs, layer: DeltaLayer, cache: StateCache, batch: Batch
    ) -> Tensor:
        """Runs the causal convolution, the gated delta rule and the gated norm.

        It reads and writes the batch's slots of `cache`, and returns rows of the shape of `z`.
        """

    def gate(self, x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
        """x * sigmoid(logits) + residual. `logits` has the width of `x`, or one column."""

    def compile(self, forward: Forward, deeper_planes: int = 0) -> Forward:
        """Returns an equivalent function, which may record the ops once and replay them.

        So `forward` must use only these ops, and a result is valid only until the next call. The
        function takes a batch on the host, and up to `deeper_planes` planes.
        """


@runtime_checkable
class AddsInNorm(Protocol):
    """Ops that add a sublayer's result to the residual stream in the next norm's kernel.

    That saves a GPU one pass, because neither cuBLAS nor an all-reduce can add the residual.
    """

    def add_and_norm(
        self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Returns x + update, and its `rms_norm`."""


def checked(
    tensor: Tensor, *shape: int, row_stride: int | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Checks a tensor's shape, dtype and strides. Kernels take raw pointers and check nothing.

    `dtype` is allowed as well as float32.
    """
    dense = tensor.is_contiguous() if row_stride is None else tensor.stride() == (row_stride, 1)
    if tensor.shape != shape or tensor.dtype not in (torch.float32, dtype) or not dense:
        name = str(dtype).removeprefix("torch.")
        raise ValueError(
            f"A kernel needs dense {name} rows of {list(shape)}, and got {tensor.dtype} of "
            f"{list(tensor.shape)} with strides {tensor.stride()}."
        )
    return tensor


def check_delta(
    inputs: DeltaInputs,
    layer: DeltaLayer,
    cache: StateCache,
    batch: Batch,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Checks all the operands of `Ops.gated_delta`, as `checked` does."""
    key_heads, heads, key_dim, value_dim, taps = layer.shape
    slots, channels = len(cache.matrices), layer.shape.channels
    if batch.states is None:
        raise ValueError("A gated-delta layer needs the StateSlots of each sequence.")
    if heads % key_heads:
        raise ValueError(f"{heads} value heads cannot share {key_heads} key heads.")
    for x, width in zip(inputs, (channels, heads * value_dim, heads, heads), strict=True):
        checked(x, len(batch.slots), width, row_stride=x.stride(0), dtype=dtype)
    checked(layer.convolution, taps, channels)
    checked(layer.decay_rates, heads)
    checked(layer.step_bias, heads)
    checked(layer.norm, value_dim)
    checked(cache.matrices, slots, heads, key_dim, value_dim)
    checked(cache.history, slots, taps - 1, channels)
