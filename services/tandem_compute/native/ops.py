"""Implements Ops with the C kernels. It checks their arguments, and replays small steps."""

from collections.abc import Callable, Iterable
from ctypes import Structure, addressof
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tandem_compute.matrices import Matrix
from tandem_compute.native import library
from tandem_compute.native.memory import Arena
from tandem_compute.native.panels import PackedLayer, Packer, Precision
from tandem_compute.ops import (
    Activation,
    Batch,
    DeltaInputs,
    DeltaLayer,
    Experts,
    Forward,
    HeadNorms,
    LayerCache,
    Linear,
    Lookup,
    Routing,
    StateCache,
    check_delta,
    checked,
)

HEAD_DIM_MULTIPLE = 16
_CACHE_FORMATS = {
    torch.float32: library.Format.FLOAT32,
    torch.bfloat16: library.Format.BF16,
    torch.int8: library.Format.INT8,
}
# Small steps are recorded and replayed, like CUDA graphs. Larger ones spend little time in Python.
_MAX_REPLAYED_ROWS = 16

_Replay = Callable[[Tensor, Batch], Tensor]


class _Recording(NamedTuple):
    calls: list[Structure]
    arena: Arena  # Holds the activations that the calls point to.


class NativeOps:
    """Not thread-safe."""

    device = torch.device("cpu")

    def __init__(
        self, name: str, path: Path, threads: int, precision: Precision | None = None
    ) -> None:
        self.name = name
        # The portable build has no integer instructions that are faster than float ones.
        self.precision = precision or (Precision.BF16 if name == "portable" else Precision.INT16)
        self._library = library.Library(path, threads)
        self._packer = Packer(self._library.lanes, self.precision)
        self._recording: _Recording | None = None

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
        *,
        rounds: bool = False,
    ) -> Linear:
        return partial(self._multiply, self._packer.pack(weight, bias, activation))

    def table(self, weight: Tensor) -> tuple[Lookup, Linear]:
        layer = self._packer.pack(weight)
        return layer.rows, partial(self._multiply, layer)

    def experts(self, routing: Routing, weights: Iterable[tuple[Matrix, Matrix]]) -> Experts:
        pack, count = self._packer.pack, len(routing.bias)
        layers = [
            layer.arguments
            for gate_up, down in weights
            for layer in (pack(gate_up, activation=Activation.SWIGLU), pack(down))
        ]
        width, hidden_width = layers[0].inputs, layers[0].outputs
        shapes = [(layer.inputs, layer.outputs) for layer in layers]
        if shapes != [(width, hidden_width), (hidden_width, width)] * count:
            raise ValueError(f"The routing needs {count} experts of one shape.")
        if not 0 < routing.chosen <= count:
            raise ValueError(f"{routing.chosen} of {count} experts cannot be chosen.")
        table = (library.LinearArguments * len(layers))(*layers)

        def apply(x: Tensor, router_logits: Tensor, residual: Tensor | None) -> Tensor:
            rows = len(x)
            out = self._empty(rows, width)
            arguments = library.ExpertsArguments(
                _address(x, rows, width),
                _address(router_logits, rows, count),
                _address(routing.bias, count),
                None if residual is None else _address(residual, rows, width),
                addressof(table),
                out.data_ptr(),
                rows,
                width,
                count,
                routing.chosen,
                routing.normalises,
                routing.scale,
                routing.softmax,
            )
            self._call(None, arguments)
            return out

        return apply

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width)
        call = library.NormArguments(x=_address(x, rows, width), weight=_address(weight, width))
        call.out, call.rows, call.width, call.epsilon = out.data_ptr(), rows, width, epsilon
        if residual is not None:
            call.residual = _address(residual, rows, width)
        self._call(None, call)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        """Not part of Ops: only vision towers use it."""
        rows, width = x.shape
        out = self._empty(rows, width)
        pointers = _address(x, rows, width), _address(weight, width), _address(bias, width)
        call = library.NormArguments(*pointers, None, out.data_ptr(), rows, width, epsilon)
        self._call(None, call)
        return out

    def place(self, batch: Batch) -> Batch:
        return batch

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        _, kv_heads, head_dim, _ = cache.keys.shape
        rows, heads = len(batch.slots), queries.shape[1] // head_dim
        _check_head_dim(head_dim)
        stride = queries.stride(0)
        rotated, out = self._empty(rows, heads * head_dim), self._empty(rows, heads * head_dim)
        cache_arguments = library.CacheArguments(
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            None if cache.scales is None else cache.scales.data_ptr(),
            kv_heads,
            head_dim,
            _CACHE_FORMATS[cache.keys.dtype],
        )
        rotate = library.RotaryArguments(
            _address(queries, rows, heads * head_dim, row_stride=stride),
            _address(keys, rows, kv_heads * head_dim, row_stride=stride),
            _address(values, rows, kv_heads * head_dim, row_stride=stride),
            _address(norms.queries, head_dim) if norms else None,
            _address(norms.keys, head_dim) if norms else None,
            rotated.data_ptr(),
            cache_arguments,
            rows,
            heads,
            stride,
            head_dim**-0.5,
            norms.epsilon if norms else 0,
        )
        attend = library.AttentionArguments(
            rotated.data_ptr(), out.data_ptr(), cache_arguments, rows, heads
        )
        self._call(batch, rotate, attend)
        return out

    def attention_in_windows(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Quantized attention for vision towers. Tensors are [windows, patches, heads, dim]."""
        windows, patches, heads, head_dim = keys.shape
        query_patches, width = queries.shape[1], heads * head_dim
        inputs = [x.flatten(2).flatten(0, 1) for x in (queries, keys, values)]
        out = self._empty(windows * query_patches, width)
        arguments = library.WindowsArguments(
            *(
                _address(x, windows * count, width, row_stride=x.stride(0))
                for x, count in zip(inputs, (query_patches, patches, patches), strict=True)
            ),
            out.data_ptr(),
            *(x.stride(0) for x in inputs),
            windows,
            patches,
            heads,
            head_dim,
            8 if self.precision is Precision.INT8 else 16,
            query_patches,
        )
        self._call(None, arguments)
        return out.view(queries.shape)

    def gated_delta(
        self, inputs: DeltaInputs, layer: DeltaLayer, cache: StateCache, batch: Batch
    ) -> Tensor:
        check_delta(inputs, layer, cache, batch)
        shape = layer.shape
        for dim in (shape.key_dim, shape.value_dim):
            _check_head_dim(dim)
        out = self._empty(*inputs.z.shape)
        weights = layer.convolution, layer.decay_rates, layer.step_bias, layer.norm
        call = library.GatedDeltaArguments(
            *(x.data_ptr() for x in (*inputs, *weights, cache.matrices, cache.history, out)),
            *(x.stride(0) for x in inputs),
            len(out),
            *shape,
            shape.channels,
            layer.epsilon,
        )
        self._call(batch, call)
        return out

    def gate(self, x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
        (rows, width), stride = x.shape, logits.stride(0)
        out, logit_width = self._empty(rows, width), 1 if logits.shape[1] == 1 else width
        call = library.GateArguments(
            _address(x, rows, width),
            _address(logits, rows, logit_width, row_stride=stride),
            None if residual is None else _address(residual, rows, width),
            out.data_ptr(),
            rows,
            width,
            logit_width,
            stride,
        )
        self._call(None, call)
        return out

    def compile(self, forward: Forward, deeper_planes: int = 0) -> Forward:
        replays: dict[torch.Size, _Replay] = {}
        activations = Arena()

        def run(x: Tensor, batch: Batch, *planes: Tensor) -> Tensor:
            if planes or len(x) > _MAX_REPLAYED_ROWS:
                return forward(x, batch, *planes)
            if x.shape not in replays:
                replays[x.shape] = self._record(forward, x, batch, activations)
            return replays[x.shape](x, batch)

        return run

    def _multiply(self, layer: PackedLayer, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, call = len(x), library.LinearArguments.from_buffer_copy(layer.arguments)
        out = self._empty(rows, call.outputs)
        call.x, call.rows, call.out = _address(x, rows, call.inputs), rows, out.data_ptr()
        if residual is not None:
            call.residual = _address(residual, rows, call.outputs)
        self._call(None, call)
        return out

    def _record(self, forward: Forward, example: Tensor, batch: Batch, arena: Arena) -> _Replay:
        arena.rewind()  # Only one replay runs at a time, so all can share one arena.
        fixed_input = arena.take(*example.shape)
        calls: list[Structure] = []
        self._recording = _Recording(calls, arena)
        try:
            result = forward(fixed_input, batch)
        finally:
            self._recording = None
        program = library.Program(self._library, calls)

        def replay(x: Tensor, batch: Batch) -> Tensor:
            fixed_input.copy_(x)
            program.run(batch)
            return result

        return replay

    def _empty(self, rows: int, width: int) -> Tensor:
        if self._recording:
            return self._recording.arena.take(rows, width)
        return torch.empty(rows, width)

    def _call(self, batch: Batch | None, *calls: Structure) -> None:
        if self._recording:
            self._recording.calls.extend(calls)
        else:
            library.Program(self._library, calls).run(batch)


def _check_head_dim(dim: int) -> None:
    if dim % HEAD_DIM_MULTIPLE:
        raise ValueError(f"A head size of {dim} is no multiple of {HEAD_DIM_MULTIPLE}.")


def _address(tensor: Tensor, *shape: int, row_stride: int | None = None) -> int:
    return checked(tensor, *shape, row_stride=row_stride).data_ptr()
