"""A gated-delta layer: a causal convolution, the gated delta rule, and a gated RMS norm.

The rule runs token by token in float32, for prefill too. So a row's bits do not depend on the batch
or the chunking, and a state can be saved after any row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_compute.gpu.arithmetic import round_to, sigmoid
from tandem_compute.gpu.attention.batches import PlacedBatch
from tandem_compute.gpu.device import Gpu, ceil_div, next_power_of_two
from tandem_compute.ops import STATE_FIELDS, DeltaInputs, DeltaLayer, StateCache, check_delta

_FIELDS = tl.constexpr(STATE_FIELDS)
# The columns of a head's state are independent. One warp keeps this many of them in registers.
_COLUMNS = 16
# A CUDA graph fixes the grid, so programs loop if a step has more sequences than this.
_USUAL_SEQUENCES = 64


def gated_delta(
    gpu: Gpu,
    dtype: torch.dtype,
    inputs: DeltaInputs,
    layer: DeltaLayer,
    cache: StateCache,
    batch: PlacedBatch,
) -> Tensor:
    check_delta(inputs, layer, cache, batch, dtype)
    (qkv, z, b, a), rows, channels = inputs, len(inputs.qkv), layer.shape.channels
    key_heads, heads, key_dim, value_dim, taps = layer.shape
    shape = {"KEY_HEADS": key_heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim}
    shape |= {"TAPS": taps, "CHANNELS": channels}
    mixed, factors = gpu.empty(rows, channels), gpu.empty(rows, heads, 2)
    gpu.launch(
        convolve,
        (rows, 2 * key_heads + heads),
        qkv,
        b,
        a,
        *(x.stride(0) for x in (qkv, b, a)),
        layer.convolution,
        layer.decay_rates,
        layer.step_bias,
        cache.history,
        batch.states,
        batch.sequence_of,
        mixed,
        factors,
        **shape,
        HEADS=heads,
        PADDED_DIM=next_power_of_two(max(key_dim, value_dim)),
        num_warps=1,
    )
    results, tiles = gpu.empty(rows, heads * value_dim), heads * ceil_div(value_dim, _COLUMNS)
    gpu.launch(
        apply_delta_rule,
        (tiles, min(rows, _USUAL_SEQUENCES)),
        qkv,
        qkv.stride(0),
        mixed,
        factors,
        cache.matrices,
        cache.history,
        batch.states,
        batch.saves,
        results,
        **shape,
        HEADS=heads,
        PADDED_KEY_DIM=next_power_of_two(key_dim),
        COLUMNS=_COLUMNS,
        SHARE=max(next_power_of_two(ceil_div(channels, tiles)), 32),
        num_warps=1,
    )
    out = gpu.empty(rows, heads * value_dim, dtype=dtype)
    gpu.launch(
        normalise_and_gate,
        (rows, heads),
        results,
        z,
        z.stride(0),
        layer.norm,
        batch.sequence_of,
        out,
        float(layer.epsilon),
        DIM=value_dim,
        PADDED_DIM=next_power_of_two(value_dim),
        num_warps=1,
    )
    return out


@triton.jit
def _input_at(
    qkv: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    first: tl.tensor,
    source: tl.tensor,
    row: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The convolution's input. Before the sequence's first row it is in the source's history."""
    new = tl.load(qkv + row.to(tl.int64) * stride + channels, inside & (row >= first), other=0.0)
    line = (source.to(tl.int64) + 1) * (TAPS - 1) - (first - row)
    is_old = (row < first) & (source >= 0)
    old = tl.load(history + line * CHANNELS + channels, inside & is_old, other=0.0)
    return tl.where(is_old, old, new.to(tl.float32))


@triton.jit
def convolve(
    qkv: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    stride: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    weights: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    history: tl.tensor,
    states: tl.tensor,
    sequence_of: tl.tensor,
    mixed: tl.tensor,
    factors: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """A program is one row and one head of the queries, the keys or the values.

    A value head's program also writes its decay and its strength to `factors`.
    """
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, head = tl.load(sequence_of + row), part - 2 * KEY_HEADS
    if sequence >= 0:
        fields = states + (1 + sequence) * _FIELDS
        first, source = tl.load(fields), tl.load(fields + 2)
        dims = tl.arange(0, PADDED_DIM)
        inside = dims < tl.where(head < 0, KEY_DIM, VALUE_DIM)
        channels = part * KEY_DIM + tl.maximum(head, 0) * (VALUE_DIM - KEY_DIM) + dims
        total = tl.zeros((PADDED_DIM,), tl.float32)
        for tap in tl.static_range(TAPS):
            at = row + (tap + 1 - TAPS)
            x = _input_at(qkv, stride, history, first, source, at, channels, inside, TAPS, CHANNELS)
            total += x * tl.load(weights + tap * CHANNELS + channels, inside, other=0.0)
        total *= sigmoid(total)
        if head < 0:
            squares = tl.sum(total * total) + 1e-6
            total *= tl.rsqrt(squares * tl.where(part < KEY_HEADS, KEY_DIM, 1))
        else:
            step = tl.load(a + row * a_stride + head).to(tl.float32) + tl.load(step_bias + head)
            pair = factors + (row * HEADS + head) * 2
            tl.store(pair, tl.exp(-tl.load(decay_rates + head) * _softplus(step)))
            tl.store(pair + 1, sigmoid(tl.load(b + row * b_stride + head).to(tl.float32)))
        tl.store(mixed + row * CHANNELS + channels, total, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Uses a series where 1 + exp(x) would lose digits. Heads with a long memory are there."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def apply_delta_rule(
    qkv: tl.tensor,
    stride: tl.tensor,
    mixed: tl.tensor,
    factors: tl.tensor,
    matrices: tl.tensor,
    history: tl.tensor,
    states: tl.tensor,
    saves: tl.tensor,
    results: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """A program has some columns of one head's state, and a SHARE of the history's channels."""
    TILES: tl.constexpr = (VALUE_DIM + COLUMNS - 1) // COLUMNS
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    tile = tl.program_id(0)
    head, columns = tile // TILES, tile % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    dims, channels = tl.arange(0, PADDED_KEY_DIM), tile * SHARE + tl.arange(0, SHARE)
    in_key, in_value = dims < KEY_DIM, columns < VALUE_DIM
    in_slot = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns
    inside = in_key[:, None] & in_value
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    value_at = head * VALUE_DIM + columns
    for sequence in range(tl.program_id(1), tl.load(states), tl.num_programs(1)):
        fields = states + (1 + sequence) * _FIELDS
        first, end = tl.load(fields), tl.load(fields + 1)
        source, own = tl.load(fields + 2).to(tl.int64), tl.load(fields + 3).to(tl.int64)
        state = tl.load(matrices + source * SLOT + in_slot, inside & (source >= 0), other=0.0)
        for offset in range(end - first):
            row = first.to(tl.int64) + offset
            line, pair = mixed + row * CHANNELS, factors + (row * HEADS + head) * 2
            # Loaded in two dimensions, these would make Triton spread each column over all threads,
            # and the sums would take 160 shuffles instead of 24.
            query = tl.load(line + query_at, in_key, other=0.0)[:, None]
            key = tl.load(line + KEY_HEADS * KEY_DIM + query_at, in_key, other=0.0)[:, None]
            value = tl.load(line + 2 * KEY_HEADS * KEY_DIM + value_at, in_value, other=0.0)
            decay, strength = tl.load(pair), tl.load(pair + 1)
            slot = tl.load(saves + row).to(tl.int64)
            state *= decay
            state += key * ((value - tl.sum(key * state, 0, keep_dims=True)) * strength)
            result = tl.sum(query * state, 0, keep_dims=True)
            tl.store(results + row * (HEADS * VALUE_DIM) + value_at, result, in_value)
            if slot >= 0:
                tl.store(matrices + slot * SLOT + in_slot, state, inside)
                _write_history(
                    qkv, stride, history, first, source, row + 1, slot, channels, TAPS, CHANNELS
                )
        if own >= 0:
            tl.store(matrices + own * SLOT + in_slot, state, inside)
            _write_history(qkv, stride, history, first, source, end, own, channels, TAPS, CHANNELS)


@triton.jit
def _write_history(
    qkv: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    first: tl.tensor,
    source: tl.tensor,
    end: tl.tensor,
    slot: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Writes the oldest line first, because `slot` may be the source."""
    inside = channels < CHANNELS
    for line in tl.static_range(TAPS - 1):
        row = end + (line + 1 - TAPS)
        x = _input_at(qkv, stride, history, first, source, row, channels, inside, TAPS, CHANNELS)
        tl.debug_barrier()  # The loads and the store may give a channel to different threads.
        tl.store(history + (slot * (TAPS - 1) + line) * CHANNELS + channels, x, inside)


@triton.jit
def normalise_and_gate(
    results: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    weight: tl.tensor,
    sequence_of: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """A program is one row and one head. A padding row gets zeros."""
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED_DIM)
    at = (row * tl.num_programs(1) + head) * DIM + dims
    is_real = (dims < DIM) & (tl.load(sequence_of + row) >= 0)
    x = tl.load(results + at, is_real, other=0.0)
    gates = tl.load(z + row * z_stride + head * DIM + dims, is_real, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / DIM + epsilon) * tl.load(weight + dims, is_real, other=0.0)
    tl.store(out + at, round_to(x * gates * sigmoid(gates), out.dtype.element_ty), dims < DIM)
