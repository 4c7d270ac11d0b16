"""Triton kernels for paged attention.

In a cache block, a head's keys and values are both [BLOCK_TOKENS, DIM]. GROUP query heads share
each of the KV_HEADS. PADDED_DIM is DIM, rounded up to a power of two.
"""

import triton
import triton.language as tl

from tandem_compute.gpu.arithmetic import dot, round_to
from tandem_core.contract import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# The initial softmax maximum. It is finite, because the difference of two infinities is NaN.
_LOWEST = tl.constexpr(-1e30)
# Adding and then subtracting this rounds a float32 to the nearest integer, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    rotated: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    scales: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Applies QK norm and RoPE, and writes the KV cache. A program is one row and one KV head."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    group_heads = tl.arange(0, PADDED_GROUP)[:, None]
    heads = (kv_head * GROUP + group_heads) * DIM
    inside = (group_heads < GROUP) & (dims < DIM)
    cos += row * PAIRS
    sin += row * PAIRS
    slot = tl.load(slots + row)

    queries += row * query_stride + heads
    query = _rotated(queries, inside, query_norm, epsilon, cos, sin, dims, DIM, PAIRS)
    keys += row * key_stride + kv_head * DIM
    key = _rotated(keys, dims < DIM, key_norm, epsilon, cos, sin, dims, DIM, PAIRS)
    value = tl.load(values + row * value_stride + kv_head * DIM + dims, dims < DIM, other=0.0)

    rotated += row * (KV_HEADS * GROUP * DIM)
    tl.store(rotated + heads + dims, round_to(query, rotated.dtype.element_ty), inside)
    if slot >= 0:
        page = (slot // _BLOCK).to(tl.int64) * KV_HEADS + kv_head
        if scales is not None:
            scales += page * (2 * _BLOCK) + slot % _BLOCK
            key = _in_8_bits(key, scales)
            value = _in_8_bits(value, scales + _BLOCK)
        at = (page * _BLOCK + slot % _BLOCK) * DIM + dims
        tl.store(cached_keys + at, round_to(key, cached_keys.dtype.element_ty), dims < DIM)
        tl.store(cached_values + at, round_to(value, cached_values.dtype.element_ty), dims < DIM)


@triton.jit
def _rotated(
    heads: tl.tensor,
    inside: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    first_half, is_rotated = dims < PAIRS, dims < 2 * PAIRS
    partners = tl.where(first_half, dims + PAIRS, dims - PAIRS)
    own = tl.load(heads + dims, inside, other=0.0)
    partner = tl.load(heads + partners, inside & is_rotated, other=0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + epsilon)
        own = own * factor * tl.load(norm + dims, dims < DIM, other=0.0)
        partner = partner * factor * tl.load(norm + partners, is_rotated, other=0.0)
    pairs = tl.minimum(dims, partners)
    cosine = tl.load(cos + pairs, is_rotated, other=1.0)
    sine = tl.load(sin + pairs, is_rotated, other=0.0)
    return own * cosine + partner * tl.where(first_half, -sine, sine)


@triton.jit
def _in_8_bits(head: tl.tensor, scale_out: tl.tensor) -> tl.tensor:
    scale = tl.div_rn(tl.max(tl.abs(head)), 127.0)
    tl.store(scale_out, scale)
    return tl.div_rn(head, tl.where(scale > 0, scale, 1.0)) + _ROUNDER - _ROUNDER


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
    """FlashAttention for one tile of queries. A query is one row of a span and one query head.

    With `log_sums` this is split-KV decode: each span has one row, and the grid's third axis splits
    its context. `out` is then [spans, heads, splits, DIM], and `merge_splits` reduces it.
    """
    # Later rows have longer contexts. Start them first, so that short programs run at the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    span, kv_head = program // tiles_per_span, tl.program_id(1)
    first_row, end_row = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    first_query = program % tiles_per_span * TILE_QUERIES
    if first_row + first_query // GROUP >= end_row:
        return
    query_ids = first_query + tl.arange(0, TILE_QUERIES)
    rows, heads = first_row + query_ids // GROUP, kv_head * GROUP + query_ids % GROUP
    valid = rows < end_row
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_head = (dims < DIM) | (DIM == PADDED_DIM)
    head_rows = rows.to(tl.int64) * (KV_HEADS * GROUP) + heads
    query = tl.load(queries + head_rows[:, None] * DIM + dims, valid[:, None] & in_head, other=0.0)
    context_lens = tl.load(visible + rows, valid, other=0)
    tables += tl.load(table_starts + first_row)

    begin, end = 0, tl.max(context_lens)
    if log_sums is not None:
        split_tokens = tl.cdiv(end, tl.num_programs(2) * TILE_TOKENS) * TILE_TOKENS
        begin = tl.program_id(2) * split_tokens
        end = tl.minimum(end, begin + split_tokens)

    # Online softmax. A fully masked tile changes no bit of a row's state, so chunking is exact.
    maxima = tl.full((TILE_QUERIES,), _LOWEST, tl.float32)
    sums = tl.zeros((TILE_QUERIES,), tl.float32)
    totals = tl.zeros((TILE_QUERIES, PADDED_DIM), tl.float32)
    offsets = tl.arange(0, TILE_TOKENS)
    in_block = (kv_head * _BLOCK + offsets % _BLOCK)[:, None] * DIM + dims
    for start in range(begin, end, TILE_TOKENS):
        tokens = start + offsets
        written = tokens < end  # Unwritten cache slots may hold NaN.
        blocks = tl.load(tables + start // _BLOCK + offsets // _BLOCK, written, other=0).to(
            tl.int64
        )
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

    sums = tl.where(sums == 0, 1.0, sums)  # A padding row, or a split with no tokens.
    if log_sums is not None:
        head_rows = (span.to(tl.int64) * (KV_HEADS * GROUP) + heads) * tl.num_programs(2)
        head_rows += tl.program_id(2)
        tl.store(log_sums + head_rows, maxima + tl.log2(sums), valid)
    tl.store(
        out + head_rows[:, None] * DIM + dims, totals / sums[:, None], valid[:, None] & in_head
    )


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor,
    log_sums: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    span, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    dims, split_ids = tl.arange(0, PADDED_DIM), tl.arange(0, MAX_SPLITS)
    head_rows = (span.to(tl.int64) * heads + head) * splits + split_ids
    row = tl.load(spans + 2 * span).to(tl.int64)
    logs = tl.load(log_sums + head_rows, split_ids < splits, other=float("-inf"))
    inside = (split_ids < splits)[:, None] & (dims < DIM)[None, :]
    results = tl.load(parts + head_rows[:, None] * DIM + dims[None, :], inside, other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row * heads + head) * DIM + dims, merged, dims < DIM)
