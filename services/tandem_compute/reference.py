"""Every op in plain torch: the definition that kernels are tested against, and the fallback."""

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.ops import Activation, Batch, Forward, LayerCache, Linear
from tandem_core.contract import BLOCK_TOKENS


class ReferenceOps:
    name = "torch"
    multiplies_bf16 = False

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        # torch has no product of mixed types, and most CPUs are slow in bf16.
        wide_weight, wide_bias = weight.float(), None if bias is None else bias.float()

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = functional.linear(x, wide_weight, wide_bias)
            if activation is Activation.SWIGLU:
                gate, up = out.chunk(2, dim=1)
                out = functional.silu(gate) * up
            elif activation is Activation.GELU_TANH:
                out = functional.gelu(out, approximate="tanh")
            return out if residual is None else out + residual

        return apply

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, epsilon)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, batch: Batch
    ) -> Tensor:
        head_dim = cache.values.shape[-1]
        queries, keys, values = (x.unflatten(1, (-1, head_dim)) for x in (queries, keys, values))
        block, offset = batch.slots // BLOCK_TOKENS, batch.slots % BLOCK_TOKENS
        cache.keys[block, :, :, offset] = _rotate(keys, batch).to(cache.keys.dtype)
        cache.values[block, :, offset] = values.to(cache.values.dtype)

        starts, counts = batch.table_starts.unique_consecutive(return_counts=True)
        sequences = zip(
            starts.tolist(),
            _rotate(queries, batch).split(counts.tolist()),
            batch.visible.split(counts.tolist()),
            strict=True,
        )
        results = [
            _attend(rows, visible, batch.tables[start:], cache)
            for start, rows, visible in sequences
        ]
        return torch.cat(results).flatten(1)

    def compile(self, forward: Forward) -> Forward:
        return forward


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    cos, sin, pairs = batch.cos[:, None], batch.sin[:, None], batch.cos.shape[1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _attend(queries: Tensor, visible: Tensor, table: Tensor, cache: LayerCache) -> Tensor:
    tokens = int(visible.max())
    blocks = table[: -(-tokens // BLOCK_TOKENS)]
    keys = cache.keys[blocks].permute(1, 0, 3, 2).flatten(1, 2)[:, :tokens]
    values = cache.values[blocks].transpose(0, 1).flatten(1, 2)[:, :tokens]
    return functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys.float()[None],
        values.float()[None],
        attn_mask=torch.arange(tokens) < visible[:, None],
        enable_gqa=True,
    )[0].transpose(0, 1)
