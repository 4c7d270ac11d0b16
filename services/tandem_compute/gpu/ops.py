"""Implements Ops with Triton kernels. No op synchronises with the GPU."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from tandem_compute.awq import Matrix
from tandem_compute.gpu.attention import Attention
from tandem_compute.gpu.batches import PlacedBatch
from tandem_compute.gpu.device import INTERPRETED, Gpu
from tandem_compute.gpu.experts import StackedExperts
from tandem_compute.gpu.graphs import CudaCapture, GraphRunner
from tandem_compute.gpu.matmul import Matmul
from tandem_compute.gpu.norm import rms_norm
from tandem_compute.gpu.packing import PackedLayer
from tandem_compute.ops import (
    Activation,
    Batch,
    Experts,
    Forward,
    HeadNorms,
    LayerCache,
    Linear,
    Lookup,
    Routing,
)


class TritonOps:
    """Not thread-safe. With `deterministic`, results are batch-invariant, bit for bit."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, *, deterministic: bool) -> None:
        self._gpu, self._dtype = Gpu.of(device), dtype
        self._gpu.require(dtype)
        self.device = self._gpu.device
        self._matmul = Matmul(self._gpu, deterministic)
        self._attention = Attention(self._gpu, dtype, deterministic)

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        layer = PackedLayer.of(weight, bias, activation, self.device, self._dtype)
        return partial(self._matmul.linear, layer)

    def table(self, weight: Tensor) -> tuple[Lookup, Linear]:
        layer = PackedLayer.of(weight, None, Activation.IDENTITY, self.device, self._dtype)
        rows = layer.weight.narrow(1, 0, layer.inputs)
        return lambda ids: rows.index_select(0, ids).float(), partial(self._matmul.linear, layer)

    def experts(self, routing: Routing, weights: Iterable[tuple[Matrix, Matrix]]) -> Experts:
        return StackedExperts(self._matmul, self._dtype, routing, weights)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        return rms_norm(self._gpu, x, weight, epsilon, residual)

    def place(self, batch: Batch) -> PlacedBatch:
        return batch if isinstance(batch, PlacedBatch) else PlacedBatch.on(self.device, batch)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        placed = self.place(batch)
        rotated = self._attention.rotate_and_store(queries, keys, values, cache, placed, norms)
        return self._attention.attend(rotated, cache, placed)

    def compile(self, forward: Forward) -> Forward:
        if INTERPRETED:
            return forward
        return GraphRunner(forward, CudaCapture(self.device), self.device)
