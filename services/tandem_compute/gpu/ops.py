"""Implements Ops with Triton kernels. No op synchronises with the GPU."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from tandem_compute.gpu.attention.batches import PlacedBatch
from tandem_compute.gpu.attention.launcher import Attention
from tandem_compute.gpu.device import INTERPRETED, Gpu
from tandem_compute.gpu.gate import gate
from tandem_compute.gpu.gated_delta import gated_delta
from tandem_compute.gpu.graphs import Capture, CudaCapture, GraphRunner
from tandem_compute.gpu.matmul.experts import StackedExperts
from tandem_compute.gpu.matmul.launcher import Matmul
from tandem_compute.gpu.matmul.packing import PackedLayer
from tandem_compute.gpu.norm import rms_norm
from tandem_compute.matrices import Matrix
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
)
from tandem_core.errors import StartupError


class TritonOps:
    """Not thread-safe. With `deterministic`, results are batch-invariant, bit for bit."""

    name = "triton"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        deterministic: bool,
        flash_prefill: bool = False,
        max_triton_rows: int | None = None,
        uses_graphs: bool = True,
    ) -> None:
        self._uses_graphs = uses_graphs
        self._gpu, self._dtype, self._flash_prefill = Gpu.of(device), dtype, flash_prefill
        self._gpu.require(dtype)
        if deterministic and (flash_prefill or max_triton_rows is not None):
            raise StartupError(
                "--deterministic uses only Triton's kernels. Leave out --flash-prefill and "
                "--max-triton-rows."
            )
        if flash_prefill and not self._gpu.has_tensor_cores(dtype):
            raise StartupError("--flash-prefill needs an A100 or later, and a 16-bit --dtype.")
        self.device = self._gpu.device
        self._matmul = Matmul(self._gpu, deterministic, max_triton_rows)
        self._attention = Attention(self._gpu, dtype, deterministic)
        # By default, cuBLAS may add the partial sums of a 16-bit result in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
        *,
        rounds: bool = False,
    ) -> Linear:
        layer = PackedLayer.of(weight, bias, activation, self.device, self._dtype, rounds=rounds)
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
        return rms_norm(self._gpu, self._dtype, x, weight, epsilon, residual=residual)[1]

    def add_and_norm(
        self, x: Tensor, update: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return rms_norm(self._gpu, self._dtype, x, weight, epsilon, update=update)

    def place(self, batch: Batch) -> PlacedBatch:
        if isinstance(batch, PlacedBatch):
            return batch
        return PlacedBatch.on(self.device, batch, prefers_flash=self._flash_prefill)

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

    def gated_delta(
        self, inputs: DeltaInputs, layer: DeltaLayer, cache: StateCache, batch: Batch
    ) -> Tensor:
        return gated_delta(self._gpu, self._dtype, inputs, layer, cache, self.place(batch))

    def gate(self, x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
        return gate(self._gpu, self._dtype, x, logits, residual)

    def compile(self, forward: Forward, deeper_planes: int = 0) -> Forward:
        if INTERPRETED:
            return forward
        # Steps are padded without graphs too, so that they need only the kernels of the warm-up.
        capture: Capture = CudaCapture(self.device) if self._uses_graphs else lambda step: step
        return GraphRunner(forward, capture, deeper_planes, prefers_flash=self._flash_prefill)
