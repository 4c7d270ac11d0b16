"""The layers that all families share. Each loads only this rank's shard of its weights."""

from collections.abc import Callable

from torch import Tensor

from tandem_compute.loading.weights import Indices
from tandem_compute.matrices import concat, fuse
from tandem_compute.ops import AddsInNorm, Batch, HeadNorms, LayerCache, StateCache
from tandem_decoder.model.architecture import Architecture
from tandem_decoder.model.gated_delta import GatedDelta
from tandem_decoder.model.layer_source import LayerSource
from tandem_decoder.model.mlp import MixtureOfExperts, Mlp
from tandem_decoder.model.shard import Shard

# The residual stream, and a sublayer's result that is yet to be added to it.
Stream = tuple[Tensor, Tensor | None]


class Layer:
    def __init__(self, source: LayerSource, index: int) -> None:
        arch, names = source.arch, source.arch.names
        source = source.within(f"layers.{index}")
        attention: _Attention | GatedDelta
        # A layer caches keys and values, unless it has a state of this shape.
        self.state_shape = None
        if arch.delta and index in arch.delta.layers:
            attention = GatedDelta(source.within("linear_attn"), arch.delta.shape)
            self.state_shape = attention.shape
        else:
            attention = _Attention(source)
        mlp: Mlp | MixtureOfExperts
        if arch.mixture and index >= arch.mixture.dense_layers:
            mlp = MixtureOfExperts(source.within(names.mlp), arch.mixture)
        else:
            mlp = Mlp(source.within(names.mlp), arch.mlp_width, source.shard.mlp)
        self._attention = _Residual(
            source, attention, names.attention_norm, names.after_attention_norm
        )
        self._mlp = _Residual(source, mlp, names.mlp_norm, names.after_mlp_norm)

    def __call__(self, stream: Stream, cache: LayerCache | StateCache, batch: Batch) -> Stream:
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
        gate_width = [len(heads) * dims] if arch.gates_attention else []
        self._widths = [*gate_width, len(heads) * dims, kv_width, kv_width]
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
        *gate, queries, keys, values = self._qkv(x).split_with_sizes(self._widths, dim=1)
        attended = self._ops.attention(queries, keys, values, cache, batch, self._norms)
        return self._out(self._ops.gate(attended, gate[0]) if gate else attended, residual)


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
        of_queries = arch.heads * dims, rows(shard.heads, rotary_order)
        if arch.gates_attention:  # All the gates are put before all the queries.
            gates = rows([2 * head + 1 for head in shard.heads], range(dims))
            doubled = [2 * head for head in shard.heads]
            of_queries = 2 * arch.heads * dims, gates + rows(doubled, rotary_order)
        return [
            of_queries,
            (arch.kv_heads * dims, rows(shard.kv_heads, rotary_order)),
            (arch.kv_heads * dims, rows(shard.kv_heads, range(dims))),
        ]
    # The fused layer has `group` query heads, a key head and a value head for each KV head.
    group = arch.heads // arch.kv_heads
    queries = [head + 2 * (head // group) for head in shard.heads]
    keys = [kv_head * (group + 2) + group for kv_head in shard.kv_heads]
    taken = rows([*queries, *keys], rotary_order) + rows([key + 1 for key in keys], range(dims))
    return [((arch.heads + 2 * arch.kv_heads) * dims, taken)]
