"""Triton kernels for paged attention. cache_kernels.py describes the cache.

A CUDA graph fixes a kernel's grid. So each program reads the length of its list of spans, and loops
if the list is longer than the grid.
"""

import triton
import triton.language as tl

from tandem_compute.gpu.arithmetic import dot, round_to
from tandem_compute.gpu.attention.spans import MAX_SPLITS, SPAN_FIELDS
from tandem_core.contract import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_FIELDS = tl.constexpr(SPAN_FIELDS)
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# The initial softmax maximum. It is finite, because the difference of two infinities is NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["tiles_per_span"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    spans: tl.tensor,
    visible: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tiles_per_span: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    """FlashAttention, by tiles of queries. A query is one row of a span and one query head.

    With `log_sums` this is split-KV decode: each span is a part of one row's context. `out` is then
    [spans, heads, DIM], and `merge_splits` reduces it.
    """
    kv_head, tiles = tl.program_id(0), tl.load(spans) * tiles_per_span
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_head = (dims < DIM) | (DIM == PADDED_DIM)
    for position in range(tl.program_id(1), tiles, tl.num_programs(1)):
        # Later rows have longer contexts. Start them first, so that short programs run at the end.
        tile = tiles - 1 - position
        span = tile // tiles_per_span
        fields = spans + (1 + span) * _FIELDS
        first_row, end_row = tl.load(fields), tl.load(fields + 1)
        query_ids = tile % tiles_per_span * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
        rows, heads = first_row + query_ids // GROUP, kv_head * GROUP + query_ids % GROUP
        valid = rows < end_row
        inside = valid[:, None] & in_head
        head_rows = rows.to(tl.int64) * (KV_HEADS * GROUP) + heads
        query = tl.load(queries + head_rows[:, None] * DIM + dims, inside, other=0.0)
        context_lens = tl.load(visible + rows, valid, other=0)

        begin, end = 0, tl.max(context_lens)
        if log_sums is not None:
            split_tokens = tl.cdiv(end, tl.load(fields + 3) * TILE_TOKENS) * TILE_TOKENS
            begin = tl.load(fields + 2) * split_tokens
            end = tl.minimum(end, begin + split_tokens)
        table = tables + tl.load(table_starts + first_row)
        maxima, sums, totals = _online_softmax(
            query, keys, values, scales, table, context_lens, begin, end, KV_HEADS, DIM, TILE_TOKENS
        )

        sums = tl.where(sums == 0, 1.0, sums)  # A padding row, or a split with no tokens.
        if log_sums is not None:
            head_rows = span.to(tl.int64) * (KV_HEADS * GROUP) + heads
            tl.store(log_sums + head_rows, maxima + tl.log2(sums), valid)
        result = round_to(totals / sums[:, None], out.dtype.element_ty)
        tl.store(out + head_rows[:, None] * DIM + dims, result, inside)


@triton.jit
def _online_softmax(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    context_lens: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A fully masked tile changes no bit of a row's state, so chunking is exact."""
    TILE_QUERIES: tl.constexpr = query.shape[0]
    PADDED_DIM: tl.constexpr = query.shape[1]
    kv_head, dims = tl.program_id(0), tl.arange(0, PADDED_DIM)[None, :]
    in_head = (dims < DIM) | (DIM == PADDED_DIM)
    maxima = tl.full((TILE_QUERIES,), _LOWEST, tl.float32)
    sums = tl.zeros((TILE_QUERIES,), tl.float32)
    totals = tl.zeros((TILE_QUERIES, PADDED_DIM), tl.float32)
    offsets = tl.arange(0, TILE_TOKENS)
    in_block = (kv_head * _BLOCK + offsets % _BLOCK)[:, None] * DIM + dims
    for start in range(begin, end, TILE_TOKENS):
        tokens = start + offsets
        written = tokens < end  # Unwritten cache slots may hold NaN.
        blocks = tl.load(table + start // _BLOCK + offsets // _BLOCK, written, other=0).to(tl.int64)
        at = blocks[:, None] * (KV_HEADS * _BLOCK * DIM) + in_block
        key = tl.load(keys + at, written[:, None] & in_head, other=0.0)
        value = tl.load(values + at, written[:, None] & in_head, other=0.0)

        scores = tl.zeros((TILE_QUERIES, TILE_TOKENS), tl.float32)
        scores = dot(query, tl.trans(round_to(key, query.dtype)), scores) * (_LOG2_E * DIM**-0.5)
        if scales is not None:
            at_scale = (blocks * KV_HEADS + kv_head) * (2 * _BLOCK) + offsets % _BLOCK
            scores *= tl.load(scales + at_scale, written, other=0.0)[None, :]
            value = value * tl.load(scales + at_scale + _BLOCK, written, other=0.0)[:, None]
        scores = tl.where(tokens[None, :] < context_lens[:, None], scores, float("-inf"))
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_maxima[:, None]), tl.exp2(maxima - new_maxima)
        maxima, sums = new_maxima, sums * decay + tl.sum(weights, 1)
        totals *= decay[:, None]
        totals = dot(round_to(weights, query.dtype), round_to(value, query.dtype), totals)
    return maxima, sums, totals


@triton.jit
def merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    decodes: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, heads = tl.program_id(0), tl.num_programs(0)
    dims, numbers = tl.arange(0, PADDED_DIM), tl.arange(0, _MAX_SPLITS)
    for span in range(tl.program_id(1), tl.load(decodes), tl.num_programs(1)):
        fields = decodes + (1 + span) * _FIELDS
        row, exists = tl.load(fields).to(tl.int64), numbers < tl.load(fields + 3)
        head_rows = (tl.load(fields + 2) + numbers).to(tl.int64) * heads + head
        logs = tl.load(log_sums + head_rows, exists, other=float("-inf"))
        inside = exists[:, None] & (dims < DIM)[None, :]
        results = tl.load(parts + head_rows[:, None] * DIM + dims[None, :], inside, other=0.0)
        weights = tl.exp2(logs - tl.max(logs))
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        at = (row * heads + head) * DIM + dims
        tl.store(out + at, round_to(merged, out.dtype.element_ty), dims < DIM)
