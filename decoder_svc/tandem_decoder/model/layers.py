"""The layers that all families share. Each loads only this rank's shard of its weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tandem_compute.loading.weights import Indices, Weights
from tandem_compute.matrices import Matrix, concat, fuse
from tandem_compute.ops import Activation, AddsInNorm, Batch, HeadNorms, LayerCache, Ops, Routing
from tandem_compute.ranks import Ranks
from tandem_decoder.model.architecture import Architecture, MoeConfig
from tandem_decoder.model.shard import Shard

# The residual stream, and a sublayer's result that is yet to be added to it.
Stream = tuple[Tensor, Tensor | None]


@dataclass(frozen=True, slots=True)
class LayerSource:
    """Everything that a layer needs to load its weights."""

    arch: Architecture
    shard: Shard
    ranks: Ranks
    ops: Ops
    weights: Weights
    prefix: str

    @property
    def rounds_updates(self) -> bool:
        """Whether a GPU rounds the sublayers' results to the model's dtype.

        float16 can overflow, so it is used only to halve an all-reduce. It is never used before a
        sandwich norm, because that norm lets training make the results arbitrarily large.
        """
        if self.weights.dtype != torch.float16:
            return True
        return self.ranks.size > 1 and not self.arch.names.after_mlp_norm

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def floats(self, name: str, *shape: int, rows: Indices | None = None) -> Tensor:
        """Reads a small tensor in float32, whatever the model's dtype."""
        return self.weights.read(self.prefix + name, *shape, rows=rows, dtype=torch.float32)

    def norm(self, name: str, width: int, order: Indices | None = None) -> Tensor:
        return self.floats(f"{name}.weight", width, rows=order).to(self.ops.device)


class Layer:
    def __init__(self, source: LayerSource, index: int) -> None:
        arch, names = source.arch, source.arch.names
        source = source.within(f"layers.{index}")
        attention = _Attention(source)
        mlp: _Mlp | _MixtureOfExperts
        if arch.mixture and index >= arch.mixture.dense_layers:
            mlp = _MixtureOfExperts(source.within(names.mlp), arch.mixture)
        else:
            mlp = _Mlp(source.within(names.mlp), arch.mlp_width, source.shard.mlp)
        self._attention = _Residual(
            source, attention, names.attention_norm, names.after_attention_norm
        )
        self._mlp = _Residual(source, mlp, names.mlp_norm, names.after_mlp_norm)

    def __call__(self, stream: Stream, cache: LayerCache, batch: Batch) -> Stream:
        return self._mlp(self._attention(stream, cache, batch))


class _Residual:
    """Wraps a sublayer in its norms, the all-reduce and the residual connection."""

    def __init__(
        self, source: LayerSource, sublayer: Callable[..., Tensor], before: str, after: str | None
    ) -> None:
        self._ops, self._ranks, self._epsilon = source.ops, source.ranks, source.arch.norm_epsilon
        self._sublayer = sublayer
        self._add_and_norm = source.ops.add_and_norm if isinstance(source.ops, AddsInNorm) else None
        self._input_norm = source.norm(before, source.arch.width)
        self._output_norm = source.norm(after, source.arch.width) if after else None

    def __call__(self, stream: Stream, *arguments: object) -> Stream:
        x, update = stream
        if self._add_and_norm and update is not None:
            x, normed = self._add_and_norm(x, update, self._input_norm, self._epsilon)
        else:
            normed = self._ops.rms_norm(x, self._input_norm, self._epsilon)
        if self._output_norm is None and not self._add_and_norm:
            # The sublayer adds the residual. Only one rank does, as the all-reduce sums them all.
            residual = x if self._ranks.rank == 0 else None
            return self._ranks.all_reduce(self._sublayer(normed, residual, *arguments)), None
        update = self._ranks.all_reduce(self._sublayer(normed, None, *arguments))
        if self._output_norm is None:
            return x, update
        return self._ops.rms_norm(update, self._output_norm, self._epsilon, residual=x), None


class _Attention:
    def __init__(self, source: LayerSource) -> None:
        arch, heads, names = source.arch, source.shard.heads, source.arch.names
        dims = arch.head_dim
        self._ops = source.ops
        kv_width = len(source.shard.kv_heads) * dims
        self._widths = [len(heads) * dims, kv_width, kv_width]
        weights, biases = [], []
        for name, (outputs, rows) in zip(names.qkv, _qkv_rows(arch, source.shard), strict=True):
            weights.append(source.weights.matrix(source.prefix + name, outputs, arch.width, rows))
            if arch.has_qkv_bias:
                biases.append(source.floats(f"{name}.bias", outputs, rows=rows))
        bias = concat(biases) if biases else None
        self._qkv = source.ops.linear(fuse(weights), bias, rounds=True)
        columns = range(heads.start * dims, heads.stop * dims)
        out = source.prefix + names.attention_out
        self._out = source.ops.linear(
            source.weights.matrix(out, arch.width, arch.heads * dims, columns=columns),
            rounds=source.rounds_updates,
        )
        self._norms = None
        if names.head_norms:
            queries, keys = (source.norm(n, dims, _rotary_order(arch)) for n in names.head_norms)
            self._norms = HeadNorms(queries, keys, arch.norm_epsilon)

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: LayerCache, batch: Batch
    ) -> Tensor:
        queries, keys, values = self._qkv(x).split_with_sizes(self._widths, dim=1)
        attended = self._ops.attention(queries, keys, values, cache, batch, self._norms)
        return self._out(attended, residual)


def _rotary_order(arch: Architecture) -> list[int]:
    """Reorders a head's dims for NeoX-style RoPE. Reordering both q and k keeps the scores."""
    rotated = 2 * len(arch.rope.axes) if arch.rope.pairs_neighbours else 0
    return [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, arch.head_dim)]


def _qkv_rows(arch: Architecture, shard: Shard) -> list[tuple[int, list[int]]]:
    """For each stored q, k, v layer: its number of output rows, and the rows for this rank."""
    dims, rotary_order = arch.head_dim, _rotary_order(arch)

    def rows(heads: Indices, order: Indices) -> list[int]:
        return [head * dims + dim for head in heads for dim in order]

    if len(arch.names.qkv) == 3:
        return [
            (arch.heads * dims, rows(shard.heads, rotary_order)),
            (arch.kv_heads * dims, rows(shard.kv_heads, rotary_order)),
            (arch.kv_heads * dims, rows(shard.kv_heads, range(dims))),
        ]
    # The fused layer has `group` query heads, a key head and a value head for each KV head.
    group = arch.heads // arch.kv_heads
    queries = [head + 2 * (head // group) for head in shard.heads]
    keys = [kv_head * (group + 2) + group for kv_head in shard.kv_heads]
    taken = rows([*queries, *keys], rotary_order) + rows([key + 1 for key in keys], range(dims))
    return [((arch.heads + 2 * arch.kv_heads) * dims, taken)]


class _Mlp:
    def __init__(self, source: LayerSource, width: int, own: range) -> None:
        gate_up, down = _mlp_weights(source, width, own)
        self._gate_up = source.ops.linear(gate_up, activation=Activation.SWIGLU, rounds=True)
        self._down = source.ops.linear(down, rounds=source.rounds_updates)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._gate_up(x), residual)


class _MixtureOfExperts:
    def __init__(self, source: LayerSource, mixture: MoeConfig) -> None:
        ops, shard, count = source.ops, source.shard, mixture.experts
        bias = source.floats("gate.e_score_correction_bias", count).to(ops.device)
        self._router = ops.linear(source.floats("gate.weight", count, source.arch.width))
        self._routed = ops.experts(
            Routing(bias, mixture.experts_per_token, mixture.normalises, mixture.scale),
            (
                _mlp_weights(source.within(f"experts.{n}"), mixture.expert_width, shard.expert)
                for n in range(count)
            ),
        )
        shared = source.within("shared_experts")
        self._shared = _Mlp(shared, mixture.shared_width, shard.shared_expert)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._routed(x, self._router(x), self._shared(x, residual))


def _mlp_weights(source: LayerSource, width: int, own: range) -> tuple[Matrix, Matrix]:
    names, outer, matrix = source.arch.names, source.arch.width, source.weights.matrix
    layers = [source.prefix + name for name in names.gate_up]
    if len(layers) == 2:
        gate_up = fuse([matrix(layer, width, outer, own) for layer in layers])
    else:
        gate_up = matrix(layers[0], 2 * width, outer, [*own, *(width + row for row in own)])
    return gate_up, matrix(source.prefix + names.down, outer, width, columns=own)
