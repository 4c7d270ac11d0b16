"""Launches the attention kernels: split-KV for decode rows, and large tiles for prefill rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tandem_compute.gpu.attention import attention_kernels, cache_kernels
from tandem_compute.gpu.attention.batches import MAX_FLASH_TOKENS, PlacedBatch
from tandem_compute.gpu.attention.spans import EXTRA_SPLITS, SPAN_FIELDS, SPAN_ROWS
from tandem_compute.gpu.device import Gpu, ceil_div, next_power_of_two
from tandem_compute.ops import HeadNorms, LayerCache, checked

MAX_HEAD_DIM = 256
# Grids are sized for a usual step, because a program without work takes time too.
_USUAL_DECODES = 256
_USUAL_PREFILLS = 8
_GATHERING_PROGRAMS = 128
_MAX_GRID = 2**16 - 1  # CUDA's limit for the second axis.


class Tile(NamedTuple):
    queries: int
    tokens: int
    warps: int
    stages: int


@dataclass(frozen=True, slots=True)
class Attention:
    gpu: Gpu
    dtype: torch.dtype
    deterministic: bool

    def attend(self, rotated: Tensor, cache: LayerCache, batch: PlacedBatch) -> Tensor:
        rows, heads, dim = rotated.shape
        # Flash attention allocates the result, and writes only the rows of its one sequence.
        uses_flash = batch.layout.uses_flash
        out = self._flash(rotated, cache, batch) if uses_flash else torch.empty_like(rotated)
        if batch.layout.has_prefills:
            count = min(rows // SPAN_ROWS + _USUAL_PREFILLS, rows // 2)
            self._attend(rotated, cache, batch, batch.prefills, count, SPAN_ROWS, out)
        decodes = min(rows, _USUAL_DECODES)
        if self.deterministic:
            self._attend(rotated, cache, batch, batch.decodes, decodes, 1, out)
        else:
            splits = len(batch.splits) // SPAN_FIELDS - 1
            parts, log_sums = self.gpu.empty(splits, heads, dim), self.gpu.empty(splits, heads)
            count = min(splits, decodes + EXTRA_SPLITS)
            self._attend(rotated, cache, batch, batch.splits, count, 1, parts, log_sums)
            merge = attention_kernels.merge_splits
            self.gpu.launch(
                merge, (heads, decodes), parts, log_sums, batch.decodes, out, **_dims(dim)
            )
        return out.view(rows, heads * dim)

    def rotate_and_store(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: LayerCache,
        batch: PlacedBatch,
        norms: HeadNorms | None,
    ) -> Tensor:
        """Writes the keys and values to the cache. Returns the rotated queries, for `attend`."""
        _, kv_heads, _, dim = cache.values.shape
        (rows, pairs), group = batch.cos.shape, queries.shape[1] // (kv_heads * dim)
        if not 2 * pairs <= dim <= MAX_HEAD_DIM:
            raise ValueError(
                f"A head has {dim} dims and {pairs} rotated pairs. The GPU kernels take up to "
                f"{MAX_HEAD_DIM} dims, and half as many pairs."
            )
        strides = [
            checked(x, rows, heads * dim, row_stride=x.stride(0), dtype=self.dtype).stride(0)
            for x, heads in ((queries, kv_heads * group), (keys, kv_heads), (values, kv_heads))
        ]
        rotated = self.gpu.empty(rows, kv_heads * group, dim, dtype=self.dtype)
        self.gpu.launch(
            cache_kernels.rotate_and_store,
            (rows, kv_heads),
            queries,
            keys,
            values,
            *strides,
            checked(norms.queries, dim) if norms else None,
            checked(norms.keys, dim) if norms else None,
            float(norms.epsilon) if norms else 0.0,
            batch.cos,
            batch.sin,
            batch.slots,
            rotated,
            cache.keys,
            cache.values,
            cache.scales,
            KV_HEADS=kv_heads,
            GROUP=group,
            PADDED_GROUP=next_power_of_two(group),
            DIM=dim,
            PADDED_DIM=next_power_of_two(dim),
            PAIRS=pairs,
        )
        return rotated

    def _attend(
        self,
        rotated: Tensor,
        cache: LayerCache,
        batch: PlacedBatch,
        spans: Tensor,
        usual_spans: int,
        span_rows: int,
        out: Tensor,
        log_sums: Tensor | None = None,
    ) -> None:
        _, kv_heads, _, dim = cache.values.shape
        group, tile = rotated.shape[1] // kv_heads, self._tile(cache, decodes=span_rows == 1)
        tiles_per_span = ceil_div(span_rows * group, tile.queries)
        self.gpu.launch(
            attention_kernels.attend,
            (kv_heads, min(usual_spans * tiles_per_span, _MAX_GRID)),
            rotated,
            cache.keys,
            cache.values,
            cache.scales,
            spans,
            batch.visible,
            batch.table_starts,
            batch.tables,
            out,
            log_sums,
            tiles_per_span,
            KV_HEADS=kv_heads,
            GROUP=group,
            **_dims(dim),
            TILE_QUERIES=tile.queries,
            TILE_TOKENS=tile.tokens,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _flash(self, rotated: Tensor, cache: LayerCache, batch: PlacedBatch) -> Tensor:
        """torch's flash attention cannot read pages of 16 tokens, so it gets a dense copy."""
        _, kv_heads, _, dim = cache.values.shape
        keys, values = self.gpu.empty(2, MAX_FLASH_TOKENS, kv_heads, dim, dtype=self.dtype)
        self.gpu.launch(
            cache_kernels.gather_context,
            (kv_heads, _GATHERING_PROGRAMS),
            cache.keys,
            cache.values,
            cache.scales,
            batch.flash,
            batch.table_starts,
            batch.tables,
            keys,
            values,
            KV_HEADS=kv_heads,
            **_dims(dim),
        )
        # `varlen_attn` calls this op, but its own arguments differ between torch's releases. The
        # causal mask is aligned so that the last query sees the last key.
        out: Tensor = torch.ops.aten._flash_attention_forward.default(
            rotated,
            keys,
            values,
            cum_seq_q=batch.flash[:2],
            cum_seq_k=batch.flash[2:],
            max_q=len(rotated),
            max_k=MAX_FLASH_TOKENS,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
        )[0]
        return out

    def _tile(self, cache: LayerCache, *, decodes: bool) -> Tile:
        """In deterministic mode, decode and prefill use one tile, and so the same machine code."""
        tokens = 64 if cache.scales is None else 32  # Dequantizing int8 needs more registers.
        if not self.gpu.has_tensor_cores(self.dtype):
            tile = Tile(16 if decodes or self.deterministic else 32, 32, warps=8, stages=1)
        elif self.deterministic:
            tile = Tile(64, tokens, warps=4, stages=3)
        elif decodes:
            tile = Tile(16, 64, warps=4, stages=3)
        else:
            tile = Tile(128, tokens, warps=8, stages=3)
        if cache.values.shape[-1] > 128:  # Half the tile then takes the same shared memory.
            return tile._replace(queries=max(tile.queries // 2, 16), tokens=tile.tokens // 2)
        return tile


def _dims(dim: int) -> dict[str, int]:
    return {"DIM": dim, "PADDED_DIM": max(next_power_of_two(dim), 16)}
