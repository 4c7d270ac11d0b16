"""A decoder-only transformer. It runs on any implementation of `Ops`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tandem_compute.loading.weights import Weights, with_progress
from tandem_compute.ops import Batch, Extent, Forward, LayerCache, Linear, Lookup, Ops, StateCache
from tandem_compute.ranks import Ranks
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.state_slots import NO_STATE
from tandem_decoder.model.architecture import Architecture
from tandem_decoder.model.layer_source import LayerSource
from tandem_decoder.model.layers import Layer
from tandem_decoder.model.rotary import Rotary
from tandem_decoder.model.shard import shards_of

NO_TOKEN = -1  # The token id of a row that an embedding fills.


class Transformer:
    """Call `allocate_cache` before the first `forward`."""

    def __init__(self, arch: Architecture, weights: Weights, ops: Ops, ranks: Ranks) -> None:
        shards = shards_of(arch, ranks.size, weights.group_size)
        source = LayerSource(arch, shards[ranks.rank], ranks, ops, weights, arch.names.prefix)
        self.arch, self.ops, self.ranks, self.shard = arch, ops, ranks, source.shard
        self.rotary = Rotary(arch)
        self.after_each_layer: Callable[[], None] = lambda: None
        self._vocabularies = [len(shard.vocabulary) for shard in shards]
        self._lookup, self._head = _load_embeddings_and_head(source)
        # GPUs all-reduce the embeddings in the model's dtype, which holds them exactly.
        is_reduced_on_gpus = ranks.size > 1 and ops.name == "triton"
        self._embedding_dtype = weights.dtype if is_reduced_on_gpus else torch.float32
        self._norm = source.norm("norm", arch.width)
        self._layers = [Layer(source, n) for n in with_progress(range(arch.layers), "layers")]
        for name in weights.stored:
            if name.startswith(arch.names.skipped):
                weights.ignore(name)

    def cache_bytes(self, dtype: torch.dtype) -> tuple[int, int]:
        """The size of one token in the KV cache, and of one slot in the state cache."""
        in_layer = LayerCache.token_bytes(len(self.shard.kv_heads), self.arch.head_dim, dtype)
        states = [layer.state_shape for layer in self._layers if layer.state_shape]
        token = (len(self._layers) - len(states)) * in_layer
        return token, sum(map(StateCache.slot_bytes, states), BLOCK_TOKENS * token if states else 0)

    def allocate_cache(self, blocks: int, dtype: torch.dtype, state_slots: int = 0) -> None:
        """Replaces any earlier KV cache and state cache."""
        self.state_slots, self._blocks, device = state_slots, blocks, self.ops.device
        shape = blocks + state_slots, len(self.shard.kv_heads), self.arch.head_dim
        self._layer_caches = [
            StateCache.allocate(state_slots, layer.state_shape, device)
            if layer.state_shape
            else LayerCache.allocate(*shape, dtype, device)
            for layer in self._layers
        ]
        self._caches = [cache for cache in self._layer_caches if isinstance(cache, LayerCache)]
        # A CUDA graph records all-reduces too. The CPU's replay records only its own kernels.
        can_compile = self.ranks.size == 1 or self.ops.device.type == "cuda"
        self._compiled: Forward = self._forward
        if can_compile:
            self._compiled = self.ops.compile(self._forward, self.arch.planes - 1)

    def embed(self, token_ids: Tensor) -> Tensor:
        """Returns zeros for a token that is not in this rank's part of the vocabulary."""
        own = self.shard.vocabulary
        nearest = token_ids.clamp(own.start, own.stop - 1)
        rows = self._lookup(nearest - own.start).to(self._embedding_dtype)
        return rows * (nearest == token_ids)[:, None]

    def forward(self, x: Tensor, batch: Batch, deeper_planes: Sequence[Tensor] = ()) -> Tensor:
        """`batch` is on the host. The result is valid until the next call."""
        return self._compiled(x.float(), batch, *(plane.float() for plane in deeper_planes))

    def save_partial_blocks(self, extents: Sequence[Extent]) -> None:
        """A state may be saved inside a KV block, which the prefix cache cannot share.

        So each slot has a block of its own, after all the others. Call this after `forward`.
        """
        for extent in extents:
            for tokens, slot in extent.state.saves if extent.state else ():
                if tokens % BLOCK_TOKENS:
                    self._copy_block(extent.blocks[tokens // BLOCK_TOKENS], self._blocks + slot)

    def restore_partial_blocks(self, extents: Sequence[Extent]) -> None:
        """Call this before `forward`, for the sequences that start from a saved state."""
        for extent in extents:
            state, (block, offset) = extent.state, divmod(extent.start, BLOCK_TOKENS)
            if offset and state and state.source not in (state.own, NO_STATE):
                self._copy_block(self._blocks + state.source, extent.blocks[block])

    def logits(self, x: Tensor) -> Tensor:
        own = self._head(self.ops.rms_norm(x, self._norm, self.arch.norm_epsilon))
        return self.ranks.all_gather(own, self._vocabularies)

    def _copy_block(self, source: int, target: int) -> None:
        for cache in self._caches:
            for part in (cache.keys, cache.values, cache.scales):
                if part is not None:
                    part[target].copy_(part[source])

    def _forward(self, x: Tensor, batch: Batch, *deeper_planes: Tensor) -> Tensor:
        batch, update = self.ops.place(batch), None
        for index, (layer, cache) in enumerate(zip(self._layers, self._layer_caches, strict=True)):
            x, update = layer((x, update), cache, batch)
            if index < len(deeper_planes):
                x = x + deeper_planes[index]
            self.after_each_layer()
        return x if update is None else x + update


def _load_embeddings_and_head(source: LayerSource) -> tuple[Lookup, Linear]:
    """The two share their memory if they are tied or equal."""
    arch, weights, own = source.arch, source.weights, source.shard.vocabulary
    embeddings, head = f"{source.prefix}{arch.names.embeddings}.weight", f"{arch.names.head}.weight"
    shape = arch.vocabulary, arch.width
    stored = [weights.stored[name] for name in (embeddings, head) if name in weights]
    if arch.may_tie and (len(stored) < 2 or stored[0].equals(stored[1])):
        # A checkpoint may store either one of two tied tensors.
        kept = head if head in weights else embeddings
        weights.ignore(embeddings if kept == head else head)
        return source.ops.table(weights.read(kept, *shape, rows=own))
    projection = source.ops.linear(weights.matrix(arch.names.head, *shape, own))
    table = weights.read(embeddings, *shape, rows=own).to(source.ops.device)
    return lambda token_ids: table.index_select(0, token_ids).float(), projection
