"""Launches the attention kernels: split-KV for decode rows, and large tiles for prefill rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tandem_compute.gpu import attention_kernels as kernels
from tandem_compute.gpu.batches import SPAN_ROWS, PlacedBatch
from tandem_compute.gpu.device import Gpu, ceil_div, next_power_of_two
from tandem_compute.ops import HeadNorms, LayerCache, checked

MAX_HEAD_DIM = 128
_MAX_SPLITS = 32
_PROGRAMS_PER_SM = 4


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
        rows, kv_heads, group, dim = rotated.shape
        out = self.gpu.empty(rows, kv_heads * group * dim)
        if len(batch.prefills):
            span_rows = min(max(batch.row_counts), SPAN_ROWS)
            self._attend(rotated, cache, batch, batch.prefills, span_rows, out)
        if len(batch.decodes):
            self._attend(rotated, cache, batch, batch.decodes, 1, out)
        return out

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
            checked(x, rows, heads * dim, row_stride=x.stride(0)).stride(0)
            for x, heads in ((queries, kv_heads * group), (keys, kv_heads), (values, kv_heads))
        ]
        rotated = self.gpu.empty(rows, kv_heads, group, dim, dtype=self.dtype)
        self.gpu.launch(
            kernels.rotate_and_store,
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
        span_rows: int,
        out: Tensor,
    ) -> None:
        _, kv_heads, group, dim = rotated.shape
        count, heads = len(spans) // 2, kv_heads * group
        tile = self._tile(cache, decodes=span_rows == 1)
        tiles_per_span = ceil_div(span_rows * group, tile.queries)
        splits, parts, log_sums = 1, out, None
        if span_rows == 1 and not self.deterministic:
            # A CUDA graph fixes the grid, so the kernel derives each split's length at run time.
            wanted = _PROGRAMS_PER_SM * self.gpu.sm_count // (count * kv_heads)
            splits = min(max(wanted, 1), _MAX_SPLITS)
        if splits > 1:
            parts = self.gpu.empty(count, heads, splits, dim)
            log_sums = self.gpu.empty(count, heads, splits)
        dims = {"DIM": dim, "PADDED_DIM": max(next_power_of_two(dim), 16)}
        self.gpu.launch(
            kernels.attend,
            (count * tiles_per_span, kv_heads, splits),
            rotated,
            cache.keys,
            cache.values,
            cache.scales,
            spans,
            batch.visible,
            batch.table_starts,
            batch.tables,
            parts,
            log_sums,
            tiles_per_span,
            KV_HEADS=kv_heads,
            GROUP=group,
            **dims,
            TILE_QUERIES=tile.queries,
            TILE_TOKENS=tile.tokens,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits > 1:
            self.gpu.launch(
                kernels.merge_splits,
                (count, heads),
                parts,
                log_sums,
                spans,
                out,
                splits,
                **dims,
                MAX_SPLITS=_MAX_SPLITS,
            )

    def _tile(self, cache: LayerCache, *, decodes: bool) -> Tile:
        """In deterministic mode, decode and prefill use one tile, and so the same machine code."""
        if not self.gpu.has_tensor_cores(self.dtype):
            return Tile(16 if decodes or self.deterministic else 32, 32, warps=8, stages=1)
        if decodes and not self.deterministic:
            return Tile(16, 64, warps=4, stages=3)
        tokens = 64 if cache.scales is None else 32  # Dequantizing int8 needs more registers.
        if self.deterministic:
            return Tile(64, tokens, warps=4, stages=3)
        return Tile(128, tokens, warps=8, stages=3)
