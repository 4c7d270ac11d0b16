"""Triton kernels that write the paged KV cache, and that copy a sequence out of it.

In a cache block, a head's keys and values are both [BLOCK_TOKENS, DIM]. GROUP query heads share
each of the KV_HEADS. PADDED_DIM is DIM, rounded up to a power of two.
"""

import triton
import triton.language as tl

from tandem_compute.gpu.arithmetic import round_to
from tandem_core.contract import BLOCK_TOKENS

_BLOCK = tl.constexpr(BLOCK_TOKENS)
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
    values += row * value_stride + kv_head * DIM
    value = tl.load(values + dims, dims < DIM, other=0.0).to(tl.float32)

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
    own = tl.load(heads + dims, inside, other=0.0).to(tl.float32)
    partner = tl.load(heads + partners, inside & is_rotated, other=0.0).to(tl.float32)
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


@triton.jit
def gather_context(
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    sequence: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    dense_keys: tl.tensor,
    dense_values: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Copies a context to [tokens, KV_HEADS, DIM]. `sequence` is `PlacedBatch.flash`."""
    kv_head, context = tl.program_id(0), tl.load(sequence + 3)
    tables += tl.load(table_starts + tl.load(sequence))
    offsets, dims = tl.arange(0, _BLOCK)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    for index in range(tl.program_id(1), tl.cdiv(context, _BLOCK), tl.num_programs(1)):
        page = tl.load(tables + index).to(tl.int64) * KV_HEADS + kv_head
        tokens = index * _BLOCK + offsets
        inside = (tokens < context) & (dims < DIM)
        source = (page * _BLOCK + offsets) * DIM + dims
        key, value = tl.load(keys + source, inside), tl.load(values + source, inside)
        if scales is not None:
            key = key * tl.load(scales + page * (2 * _BLOCK) + offsets)
            value = value * tl.load(scales + page * (2 * _BLOCK) + _BLOCK + offsets)
        target = (tokens * KV_HEADS + kv_head) * DIM + dims
        tl.store(dense_keys + target, round_to(key, dense_keys.dtype.element_ty), inside)
        tl.store(dense_values + target, round_to(value, dense_values.dtype.element_ty), inside)
