"""The ops on C kernels: packing weights for them, and recording whole steps to replay."""

from collections.abc import Callable
from ctypes import Structure
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.native.library import (
    AttentionArguments,
    CacheArguments,
    Library,
    LinearArguments,
    NormArguments,
    Program,
    RotaryArguments,
)
from tandem_compute.native.memory import Arena
from tandem_compute.ops import Activation, Batch, Forward, LayerCache, Linear

HEAD_DIM_MULTIPLE = 16
_INPUT_MULTIPLE = 32
# With more rows than this, the time in Python is lost in the arithmetic.
_MAX_REPLAYED_ROWS = 16


class NativeOps:
    """For one thread at a time."""

    def __init__(self, name: str, path: Path, threads: int) -> None:
        self.name = name
        self.multiplies_bf16 = name == "avx512_bf16"
        self._library = Library(path, threads)
        self._weights = Arena()
        self._recording: tuple[list[Structure], Arena] | None = None

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        outputs, inputs = weight.shape
        outputs //= 2 if activation is Activation.SWIGLU else 1
        is_bf16 = _is_bf16(weight)
        panels = self._in_panels(functional.pad(weight, (0, -inputs % _INPUT_MULTIPLE)), activation)
        count, _, padded_inputs = panels.shape
        # A 32-bit word holds one float32 input's weight, or two neighbouring bf16 ones.
        words = panels.view(torch.int32).transpose(1, 2)
        packed = self._weights.take(*words.shape, dtype=torch.int32).copy_(words)
        biases = None if bias is None else self._in_panels(bias.float()[:, None], activation)

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            rows = len(x)
            out = self._new(rows, outputs)
            arguments = LinearArguments(
                _address(x, rows, inputs),
                None if biases is None else biases.data_ptr(),
                None if residual is None else _address(residual, rows, outputs),
                packed.data_ptr(),
                out.data_ptr(),
                *(rows, inputs, padded_inputs, outputs, count, is_bf16, activation),
            )
            self._call(None, arguments)
            return out

        return apply

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = x.shape
        out = self._new(rows, width)
        pointers = _address(x, rows, width), _address(weight, width), out.data_ptr()
        self._call(None, NormArguments(*pointers, rows, width, epsilon))
        return out

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, batch: Batch
    ) -> Tensor:
        _, kv_heads, head_dim, _ = cache.keys.shape
        rows, heads = len(batch.slots), queries.shape[1] // head_dim
        if head_dim % HEAD_DIM_MULTIPLE:
            raise ValueError(f"A head size of {head_dim} is no multiple of {HEAD_DIM_MULTIPLE}.")
        stride = queries.stride(0)
        rotated, out = self._new(rows, heads * head_dim), self._new(rows, heads * head_dim)
        stored = CacheArguments(
            cache.keys.data_ptr(), cache.values.data_ptr(), kv_heads, head_dim, _is_bf16(cache.keys)
        )
        rotate = RotaryArguments(
            _address(queries, rows, heads * head_dim, row_stride=stride),
            _address(keys, rows, kv_heads * head_dim, row_stride=stride),
            _address(values, rows, kv_heads * head_dim, row_stride=stride),
            *(rotated.data_ptr(), stored, rows, heads, stride, head_dim**-0.5),
        )
        attend = AttentionArguments(rotated.data_ptr(), out.data_ptr(), stored, rows, heads)
        self._call(batch, rotate, attend)
        return out

    def compile(self, forward: Forward) -> Forward:
        replays: dict[torch.Size, Callable[[Tensor, Batch], Tensor]] = {}
        activations = Arena()

        def run(x: Tensor, batch: Batch) -> Tensor:
            if len(x) > _MAX_REPLAYED_ROWS:
                return forward(x, batch)
            if x.shape not in replays:
                replays[x.shape] = self._record(forward, x, batch, activations)
            return replays[x.shape](x, batch)

        return run

    def _record(self, forward: Forward, example: Tensor, batch: Batch, arena: Arena) -> Forward:
        arena.rewind()  # Only one replay runs at a time, so all share their activations.
        fixed_input = arena.take(*example.shape)
        calls: list[Structure] = []
        self._recording = calls, arena
        try:
            result = forward(fixed_input, batch)
        finally:
            self._recording = None
        program = Program(self._library, calls)

        def replay(x: Tensor, batch: Batch) -> Tensor:
            fixed_input.copy_(x)
            program.run(batch)
            return result

        return replay

    def _new(self, rows: int, width: int) -> Tensor:
        return self._recording[1].take(rows, width) if self._recording else torch.empty(rows, width)

    def _call(self, batch: Batch | None, *calls: Structure) -> None:
        if self._recording:
            self._recording[0].extend(calls)
        else:
            Program(self._library, calls).run(batch)

    def _in_panels(self, weight: Tensor, activation: Activation) -> Tensor:
        """[outputs, inputs] to [panels, 2 * lanes, inputs], with each gate beside its up."""
        parts = weight.chunk(2) if activation is Activation.SWIGLU else (weight,)
        size = 2 * self._library.lanes // len(parts)
        padded = [functional.pad(part, (0, 0, 0, -len(part) % size)) for part in parts]
        return torch.cat([part.unflatten(0, (-1, size)) for part in padded], dim=1)


def _is_bf16(tensor: Tensor) -> bool:
    if tensor.dtype not in (torch.bfloat16, torch.float32):
        raise ValueError(f"The kernels store bfloat16 or float32, not {tensor.dtype}.")
    return tensor.dtype == torch.bfloat16


def _address(tensor: Tensor, *shape: int, row_stride: int | None = None) -> int:
    """C trusts what it is told, so nothing reaches it unchecked."""
    dense = tensor.is_contiguous() if row_stride is None else tensor.stride() == (row_stride, 1)
    if tensor.shape != shape or tensor.dtype != torch.float32 or not dense:
        raise ValueError(
            f"A kernel needs dense float32 rows of {list(shape)}, and got {tensor.dtype} of "
            f"{list(tensor.shape)} with strides {tensor.stride()}."
        )
    return tensor.data_ptr()
