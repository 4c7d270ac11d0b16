"""Fills transformers' vision modules with weights, and puts their heavy parts on our kernels."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from tandem_compute.native.ops import HEAD_DIM_MULTIPLE, NativeOps
from tandem_compute.ops import Activation, Batch, Extent, LayerCache, Linear, Ops
from tandem_compute.weights import Weights
from tandem_core.contract import BLOCK_TOKENS

log = logging.getLogger(__name__)


class ModuleLoader:
    def __init__(self, weights: Weights, ops: Ops) -> None:
        self._weights, self._ops = weights, ops
        # Matrix units outrun any vector kernel, and torch reaches them through oneDNN.
        has_matrix_units = torch.cpu.get_capabilities().get("amx_bf16", False)
        stays_in_bf16 = has_matrix_units and weights.dtype == torch.bfloat16
        if stays_in_bf16:
            log.info("The tower runs on torch instead, for this CPU's matrix units")
        self.activation_dtype = torch.bfloat16 if stays_in_bf16 else torch.float32
        self.uses_kernels = isinstance(ops, NativeOps) and not stays_in_bf16

    def use_fast_attention(self, config: PreTrainedConfig) -> None:
        """For a tower in which every patch of a unit attends to every other."""
        head_dim = config.hidden_size // config.num_attention_heads
        if self.uses_kernels and head_dim % HEAD_DIM_MULTIPLE == 0:
            AttentionInterface.register("tandem", _Attention(self._ops))
            config._attn_implementation = "tandem"

    def load(
        self, module: nn.Module, prefix: str, fused: Mapping[str, Activation] | None = None
    ) -> None:
        """Fills a module that was built on the meta device."""
        stored = {
            name: self._weights.read(prefix + name, *empty.shape).to(self.activation_dtype)
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(stored, assign=True)
        for name, child in list(module.named_modules()):
            if self.uses_kernels and isinstance(child, nn.Linear):
                # A tower is bound by arithmetic, so narrow weights pay only with bf16 products.
                dtype = self._weights.dtype if self._ops.multiplies_bf16 else torch.float32
                linear = self._ops.linear(
                    stored[f"{name}.weight"].to(dtype),
                    stored.get(f"{name}.bias"),
                    (fused or {}).get(name, Activation.IDENTITY),
                )
                module.set_submodule(name, _Linear(linear))


class _Linear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self._linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.flatten(0, -2).contiguous()).view(*x.shape[:-1], -1)


class _Attention:
    """The decoder's paged attention, over a cache that holds one unit and masks nothing."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._prepared: tuple[torch.Size, LayerCache, Batch] | None = None

    def __call__(
        self, module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        _one, heads, patches, head_dim = keys.shape
        if self._prepared is None or self._prepared[0] != keys.shape:
            blocks, unrotated = -(-patches // BLOCK_TOKENS), torch.empty(patches, 0)
            self._prepared = (
                keys.shape,
                LayerCache.allocate(blocks, heads, head_dim, torch.float32),
                Batch.of([Extent(0, patches, range(blocks))], unrotated, unrotated, causal=False),
            )
        _shape, cache, batch = self._prepared
        q, k, v = (x.transpose(1, 2).reshape(patches, -1) for x in (queries, keys, values))
        return self._ops.attention(q, k, v, cache, batch).view(1, patches, heads, head_dim), None
