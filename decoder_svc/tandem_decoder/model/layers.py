"""The layers that all families share, each loading its own rank's part of its weights."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tandem_compute.awq import Matrix, joined, stacked
from tandem_compute.loading.weights import Indices, Weights
from tandem_compute.ops import Activation, Batch, HeadNorms, LayerCache, Ops, Routing
from tandem_compute.ranks import Ranks
from tandem_decoder.model.architecture import Architecture, Mixture
from tandem_decoder.model.shard import Shard


@dataclass(frozen=True, slots=True)
class Source:
    """What a layer is built from."""

    arch: Architecture
    shard: Shard
    ranks: Ranks
    ops: Ops
    weights: Weights
    prefix: str

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def floats(self, name: str, *shape: int, rows: Indices | None = None) -> Tensor:
        """Small tensors keep all their precision."""
        return self.weights.read(self.prefix + name, *shape, rows=rows, dtype=torch.float32)

    def norm(self, name: str, width: int, order: Indices | None = None) -> Tensor:
        return self.floats(f"{name}.weight", width, rows=order).to(self.ops.device)


class Layer:
    def __init__(self, source: Source, index: int) -> None:
        arch, names = source.arch, source.arch.names
        source = source.within(f"layers.{index}")
        self._attention = _Attention(source)
        self._mlp: _Mlp | _MixtureOfExperts = (
            _MixtureOfExperts(source.within(names.mlp), arch.mixture)
            if arch.mixture and index >= arch.mixture.dense_layers
            else _Mlp(source.within(names.mlp), arch.mlp_width, source.shard.mlp)
        )
        self._first = _Branch(source, names.attention_norm, names.after_attention_norm)
        self._second = _Branch(source, names.mlp_norm, names.after_mlp_norm)

    def __call__(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        x = self._first.join(x, self._attention(*self._first.fork(x), cache, batch))
        return self._second.join(x, self._mlp(*self._second.fork(x)))


class _Branch:
    """The way off the residual stream and back: norms, and the sum over the ranks."""

    def __init__(self, source: Source, before: str, after: str | None) -> None:
        self._ops, self._ranks, self._epsilon = source.ops, source.ranks, source.arch.norm_epsilon
        self._before = source.norm(before, source.arch.width)
        self._after = source.norm(after, source.arch.width) if after else None

    def fork(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The branch's input, and the residual if its last product is to add that."""
        adds = self._after is None and self._ranks.rank == 0
        return self._ops.rms_norm(x, self._before, self._epsilon), x if adds else None

    def join(self, x: Tensor, result: Tensor) -> Tensor:
        total = self._ranks.sum(result)
        if self._after is None:
            return total
        return self._ops.rms_norm(total, self._after, self._epsilon, residual=x)


class _Attention:
    def __init__(self, source: Source) -> None:
        arch, heads, names = source.arch, source.shard.heads, source.arch.names
        dims = arch.head_dim
        self._ops = source.ops
        self._widths = [len(own) * dims for own in (heads, *[source.shard.kv_heads] * 2)]
        weights, biases = [], []
        for name, (outputs, rows) in zip(names.qkv, _qkv_rows(arch, source.shard), strict=True):
            weights.append(source.weights.matrix(source.prefix + name, outputs, arch.width, rows))
            if arch.has_qkv_bias:
                biases.append(source.floats(f"{name}.bias", outputs, rows=rows))
        self._qkv = source.ops.linear(stacked(weights), joined(biases) if biases else None)
        columns = range(heads.start * dims, heads.stop * dims)
        out = source.prefix + names.attention_out
        self._out = source.ops.linear(
            source.weights.matrix(out, arch.width, arch.heads * dims, columns=columns)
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
    """The ops pair a dim from each half. Moving queries' and keys' dims alike changes no score."""
    rotated = 2 * len(arch.rope.axes) if arch.rope.pairs_neighbours else 0
    return [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, arch.head_dim)]


def _qkv_rows(arch: Architecture, shard: Shard) -> list[tuple[int, list[int]]]:
    """For each stored layer, its number of outputs and those to take."""
    dims, sharing, turned = arch.head_dim, arch.heads // arch.kv_heads, _rotary_order(arch)

    def rows(heads: Indices, order: Indices) -> list[int]:
        return [head * dims + dim for head in heads for dim in order]

    if len(arch.names.qkv) == 3:
        return [
            (arch.heads * dims, rows(shard.heads, turned)),
            (arch.kv_heads * dims, rows(shard.kv_heads, turned)),
            (arch.kv_heads * dims, rows(shard.kv_heads, range(dims))),
        ]
    queries = [head + 2 * (head // sharing) for head in shard.heads]
    keys = [kv_head * (sharing + 2) + sharing for kv_head in shard.kv_heads]
    taken = rows([*queries, *keys], turned) + rows([key + 1 for key in keys], range(dims))
    return [((arch.heads + 2 * arch.kv_heads) * dims, taken)]


class _Mlp:
    def __init__(self, source: Source, width: int, own: range) -> None:
        gate_up, down = _mlp_weights(source, width, own)
        self._gate_up = source.ops.linear(gate_up, activation=Activation.SWIGLU)
        self._down = source.ops.linear(down)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._down(self._gate_up(x), residual)


class _MixtureOfExperts:
    def __init__(self, source: Source, mixture: Mixture) -> None:
        ops, shard, count = source.ops, source.shard, mixture.experts
        bias = source.floats("gate.e_score_correction_bias", count).to(ops.device)
        self._router = ops.linear(source.floats("gate.weight", count, source.arch.width))
        self._routed = ops.experts(
            Routing(bias, mixture.chosen, mixture.normalises, mixture.scale),
            (
                _mlp_weights(source.within(f"experts.{n}"), mixture.expert_width, shard.expert)
                for n in range(count)
            ),
        )
        shared = source.within("shared_experts")
        self._shared = _Mlp(shared, mixture.shared_width, shard.shared_expert)

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self._routed(x, self._router(x), self._shared(x, residual))


def _mlp_weights(source: Source, width: int, own: range) -> tuple[Matrix, Matrix]:
    names, outer, matrix = source.arch.names, source.arch.width, source.weights.matrix
    layers = [source.prefix + name for name in names.gate_up]
    if len(layers) == 2:
        gate_up = stacked([matrix(layer, width, outer, own) for layer in layers])
    else:
        gate_up = matrix(layers[0], 2 * width, outer, [*own, *(width + row for row in own)])
    return gate_up, matrix(source.prefix + names.down, outer, width, columns=own)
