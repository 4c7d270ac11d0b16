"""Kernels for paged attention.

In a block, a head's keys and its values are both [BLOCK_TOKENS, DIM]. GROUP query heads share each
of the KV_HEADS. PADDED_DIM is DIM, up to a power of two.
"""

import triton
import triton.language as tl

from tandem_compute.gpu.arithmetic import dot, narrowed
from tandem_core.contract import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
_LOG2_E = tl.constexpr(1.4426950408889634)
# Below any score, but finite: the difference of two infinities would be NaN.
_LOWEST = tl.constexpr(-1e30)
# Adding this and taking it away leaves the nearest integer, and the even one in a tie.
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
    """One row's key and value for one KV head, and the queries that share it."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    members = tl.arange(0, PADDED_GROUP)[:, None]
    heads = (kv_head * GROUP + members) * DIM
    inside = (members < GROUP) & (dims < DIM)
    cos += row * PAIRS
    sin += row * PAIRS
    slot = tl.load(slots + row)

    queries += row * query_stride + heads
    query = _rotated(queries, inside, query_norm, epsilon, cos, sin, dims, DIM, PAIRS)
    keys += row * key_stride + kv_head * DIM
    key = _rotated(keys, dims < DIM, key_norm, epsilon, cos, sin, dims, DIM, PAIRS)
    value = tl.load(values + row * value_stride + kv_head * DIM + dims, dims < DIM, other=0.0)

    rotated += row * (KV_HEADS * GROUP * DIM)
    tl.store(rotated + heads + dims, narrowed(query, rotated.dtype.element_ty), inside)
    if slot >= 0:
        page = (slot // _BLOCK).to(tl.int64) * KV_HEADS + kv_head
        if scales is not None:
            scales += page * (2 * _BLOCK) + slot % _BLOCK
            key = _in_8_bits(key, scales)
            value = _in_8_bits(value, scales + _BLOCK)
        at = (page * _BLOCK + slot % _BLOCK) * DIM + dims
        tl.store(cached_keys + at, narrowed(key, cached_keys.dtype.element_ty), dims < DIM)
        tl.store(cached_values + at, narrowed(value, cached_values.dtype.element_ty), dims < DIM)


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
    leads, turns = dims < PAIRS, dims < 2 * PAIRS
    partners = tl.where(leads, dims + PAIRS, dims - PAIRS)
    own = tl.load(heads + dims, inside, other=0.0)
    partner = tl.load(heads + partners, inside & turns, other=0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + epsilon)
        own = own * factor * tl.load(norm + dims, dims < DIM, other=0.0)
        partner = partner * factor * tl.load(norm + partners, turns, other=0.0)
    pairs = tl.minimum(dims, partners)
    cosine, sine = tl.load(cos + pairs, turns, other=1.0), tl.load(sin + pairs, turns, other=0.0)
    return own * cosine + partner * tl.where(leads, -sine, sine)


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
    """A tile of queries, which are a span's rows times the heads that share one KV head.

    With `log_sums`, spans have one row each and the grid's third axis splits their context. `out`
    is then [spans, heads, splits, DIM], for `merge_splits`.
    """
    # Later rows see more tokens. They start first, so that the short programs fill the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    span, kv_head = program // tiles_per_span, tl.program_id(1)
    first_row, end_row = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    first_query = program % tiles_per_span * TILE_QUERIES
    if first_row + first_query // GROUP >= end_row:
        return
    places = first_query + tl.arange(0, TILE_QUERIES)
    rows, heads = first_row + places // GROUP, kv_head * GROUP + places % GROUP
    live = rows < end_row
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_head = (dims < DIM) | (DIM == PADDED_DIM)
    lines = rows.to(tl.int64) * (KV_HEADS * GROUP) + heads
    query = tl.load(queries + lines[:, None] * DIM + dims, live[:, None] & in_head, other=0.0)
    limits = tl.load(visible + rows, live, other=0)
    tables += tl.load(table_starts + first_row)

    begin, end = 0, tl.max(limits)
    if log_sums is not None:
        share = tl.cdiv(end, tl.num_programs(2) * TILE_TOKENS) * TILE_TOKENS
        begin = tl.program_id(2) * share
        end = tl.minimum(end, begin + share)

    # A tile of tokens that a row cannot see leaves that row's state as it was, bit for bit.
    peaks = tl.full((TILE_QUERIES,), _LOWEST, tl.float32)
    sums = tl.zeros((TILE_QUERIES,), tl.float32)
    totals = tl.zeros((TILE_QUERIES, PADDED_DIM), tl.float32)
    offsets = tl.arange(0, TILE_TOKENS)
    in_block = (kv_head * _BLOCK + offsets % _BLOCK)[:, None] * DIM + dims
    for start in range(begin, end, TILE_TOKENS):
        tokens = start + offsets
        written = tokens < end  # Beyond it, the cache may hold NaN.
        blocks = tl.load(tables + start // _BLOCK + offsets // _BLOCK, written, other=0).to(
            tl.int64
        )
        at = blocks[:, None] * (KV_HEADS * _BLOCK * DIM) + in_block
        key = tl.load(keys + at, written[:, None] & in_head, other=0.0)
        value = tl.load(values + at, written[:, None] & in_head, other=0.0)

        scores = tl.zeros((TILE_QUERIES, TILE_TOKENS), tl.float32)
        scores = dot(query, tl.trans(narrowed(key, query.dtype)), scores) * (_LOG2_E * DIM**-0.5)
        if scales is not None:
            at_scale = (blocks * KV_HEADS + kv_head) * (2 * _BLOCK) + offsets % _BLOCK
            scores *= tl.load(scales + at_scale, written, other=0.0)[None, :]
            value = value * tl.load(scales + at_scale + _BLOCK, written, other=0.0)[:, None]
        scores = tl.where(tokens[None, :] < limits[:, None], scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        peaks, sums = new_peaks, sums * decay + tl.sum(weights, 1)
        totals *= decay[:, None]
        totals = dot(narrowed(weights, query.dtype), narrowed(value, query.dtype), totals)

    sums = tl.where(sums == 0, 1.0, sums)  # A padding row, or a split with no tokens.
    if log_sums is not None:
        lines = (span.to(tl.int64) * (KV_HEADS * GROUP) + heads) * tl.num_programs(2)
        lines += tl.program_id(2)
        tl.store(log_sums + lines, peaks + tl.log2(sums), live)
    tl.store(out + lines[:, None] * DIM + dims, totals / sums[:, None], live[:, None] & in_head)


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
    dims, each = tl.arange(0, PADDED_DIM), tl.arange(0, MAX_SPLITS)
    lines = (span.to(tl.int64) * heads + head) * splits + each
    row = tl.load(spans + 2 * span).to(tl.int64)
    logs = tl.load(log_sums + lines, each < splits, other=float("-inf"))
    inside = (each < splits)[:, None] & (dims < DIM)[None, :]
    results = tl.load(parts + lines[:, None] * DIM + dims[None, :], inside, other=0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row * heads + head) * DIM + dims, merged, dims < DIM)
