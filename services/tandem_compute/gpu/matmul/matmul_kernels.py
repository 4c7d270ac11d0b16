"""Triton kernels for x W^T, with plain, 4-bit or FP8 weights, for one layer or a stack of experts.

INPUTS and COLUMNS are the weight's padded dims. GROUP is the number of inputs that share a scale,
or 0 for plain weights. FP8 weights arrive as int8, because Triton has no e4m3 before sm_89.
With experts, a row is one (token, chosen expert) pair, and FAN adjacent rows share one row of x.
"""

import triton
import triton.language as tl

from tandem_compute.gpu.arithmetic import dot, round_to, sigmoid
from tandem_compute.gpu.matmul.packing import CHUNK_INPUTS, PLANE_INPUTS
from tandem_compute.matrices import SMALLEST_GROUP
from tandem_compute.ops import Activation

_CHUNK = tl.constexpr(CHUNK_INPUTS)
_PLANE = tl.constexpr(PLANE_INPUTS)
_RUN = tl.constexpr(SMALLEST_GROUP)  # So many adjacent inputs always share a scale.
_SWIGLU = tl.constexpr(int(Activation.SWIGLU))
_GELU_TANH = tl.constexpr(int(Activation.GELU_TANH))
_BYPASS_L1 = tl.constexpr(".cg")  # Weights are read once, and would evict x from L1.


@triton.jit(do_not_specialize=["rows"])
def multiply_vectors(
    x: tl.tensor,
    weight: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    expert_of: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FAN: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """GEMV: one row times a few columns, without tensor cores. It is bound by memory bandwidth."""
    row = tl.program_id(0) % rows
    first_column = tl.program_id(0) // rows * TILE_COLUMNS
    x += (row // FAN).to(tl.int64) * INPUTS
    first_weight_row = first_column.to(tl.int64)
    if expert_of is not None:
        first_weight_row += tl.load(expert_of + row).to(tl.int64) * COLUMNS

    if weight.dtype.element_ty == tl.int8:
        weight += first_weight_row * INPUTS
        groups += first_weight_row * (INPUTS // GROUP)
        sums = _float8_sums(x, weight, groups, INPUTS, GROUP, TILE_COLUMNS, TILE_INPUTS)
    elif GROUP:
        weight += first_weight_row * (INPUTS // 8)
        groups += first_weight_row * (INPUTS // GROUP)
        sums = _quantised_sums(x, weight, groups, INPUTS, GROUP, TILE_COLUMNS, TILE_INPUTS)
    else:
        sums = _plain_sums(x, weight + first_weight_row * INPUTS, INPUTS, TILE_COLUMNS, TILE_INPUTS)
    row_ids = row + tl.arange(0, 1)
    _finish(
        sums[None, :],
        row_ids,
        row_ids < rows,
        first_column,
        bias,
        residual,
        out,
        OUTPUTS,
        ACTIVATION,
    )


@triton.jit
def _plain_sums(
    x: tl.tensor,
    weight: tl.tensor,
    INPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    weight_rows = weight + tl.arange(0, TILE_COLUMNS)[:, None] * INPUTS
    totals = tl.zeros((TILE_COLUMNS, TILE_INPUTS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        at = start + tl.arange(0, TILE_INPUTS)[None, :]
        weights = tl.load(weight_rows + at, at < INPUTS, other=0.0, cache_modifier=_BYPASS_L1)
        totals += weights.to(tl.float32) * tl.load(x + at, at < INPUTS, other=0.0).to(tl.float32)
    return tl.sum(totals, 1)


@triton.jit
def _float8_sums(
    x: tl.tensor,
    weight: tl.tensor,
    groups: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """GEMV on FP8 weights. A thread holds 16 codes of each column, which share their scale."""
    RUNS: tl.constexpr = TILE_INPUTS // 16
    columns = tl.arange(0, TILE_COLUMNS)[:, None]
    totals = tl.zeros((TILE_COLUMNS, RUNS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        at = start + tl.arange(0, TILE_INPUTS)[None, :]
        codes = tl.load(
            weight + columns * INPUTS + at, at < INPUTS, other=0, cache_modifier=_BYPASS_L1
        )
        products = _from_float8(codes) * tl.load(x + at, at < INPUTS, other=0.0).to(tl.float32)
        runs = start + 16 * tl.arange(0, RUNS)[None, :]
        at_group = columns * (INPUTS // GROUP) + runs // GROUP
        scales = tl.load(groups + at_group, runs < INPUTS, other=0.0)
        totals += tl.sum(tl.reshape(products, (TILE_COLUMNS, RUNS, 16)), 2) * scales
    return tl.sum(totals, 1)


@triton.jit
def _quantised_sums(
    x: tl.tensor,
    weight: tl.tensor,
    groups: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """GEMV on 4-bit weights. A thread holds four words of each column, which share their groups."""
    WORDS: tl.constexpr = INPUTS // 8
    FOURS: tl.constexpr = TILE_INPUTS // 32
    PLANES: tl.constexpr = GROUP // _PLANE
    columns = tl.arange(0, TILE_COLUMNS)[:, None]
    totals = tl.zeros((TILE_COLUMNS, FOURS), tl.float32)
    for start in range(0, WORDS, 4 * FOURS):
        at = start + tl.arange(0, 4 * FOURS)[None, :]
        words = tl.load(
            weight + columns * WORDS + at, at < WORDS, other=0, cache_modifier=_BYPASS_L1
        )
        tl.debug_barrier()  # Without this, ptxas delays loads to save registers, and memory idles.
        words = tl.reshape(words, (TILE_COLUMNS, FOURS, 4))
        first_plane = x + at // _PLANE * _CHUNK + at % _PLANE
        chunks = (start + 4 * tl.arange(0, FOURS)[None, :]) // _PLANE
        for part in tl.static_range(_CHUNK // GROUP):
            at_group = columns * (INPUTS // GROUP) + chunks * (_CHUNK // GROUP) + part
            group = tl.load(groups + at_group, chunks < INPUTS // _CHUNK, other=0)
            scale, zero = _scale_and_zero(group)
            sums = tl.zeros((TILE_COLUMNS, FOURS, 4), tl.float32)
            for plane in tl.static_range(part * PLANES, (part + 1) * PLANES):
                inputs = tl.load(first_plane + plane * _PLANE, at < WORDS, other=0.0)
                inputs = tl.reshape(inputs.to(tl.float32), (1, FOURS, 4))
                sums += _centred(words, zero[:, :, None], plane) * inputs
            totals += tl.sum(sums, 2) * scale
    return tl.sum(totals, 1)


@triton.jit(do_not_specialize=["rows"])
def multiply_tiles(
    x: tl.tensor,
    weight: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FAN: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """GEMM: one tile of rows by columns, in x's dtype. The grid's third axis is split-K.

    With experts, `order` has the rows sorted by expert, and `counts` has each expert's row count.
    """
    # Programs that start together should read the same weights, which then come from L2.
    if order is None:
        first_column = tl.program_id(1) * TILE_COLUMNS
        tile_rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        live = tile_rows < rows
        expert = 0
    else:
        first_column = tl.program_id(0) * TILE_COLUMNS
        expert, first, end = _find_tile(counts, tl.program_id(1), PADDED_EXPERTS, TILE_ROWS)
        if first >= end:
            return
        positions = first + tl.arange(0, TILE_ROWS)
        live = positions < end
        tile_rows = tl.load(order + positions, live, other=0)

    columns = tl.minimum(first_column + tl.arange(0, TILE_COLUMNS), COLUMNS - 1)
    weight_rows = (expert * COLUMNS + columns).to(tl.int64)[:, None]
    x += (tile_rows // FAN).to(tl.int64)[None, :] * INPUTS
    STEPS: tl.constexpr = (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS
    split, splits = tl.program_id(2), tl.num_programs(2)

    # The weights are the left operand, which Hopper can multiply straight from registers.
    totals = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for step in range(STEPS * split // splits, STEPS * (split + 1) // splits):
        if weight.dtype.element_ty == tl.int8:
            for run in tl.static_range(_CHUNK // _RUN):
                start = step * _CHUNK + run * _RUN
                scale = tl.load(groups + weight_rows * (INPUTS // GROUP) + start // GROUP)
                at = start + tl.arange(0, _RUN)
                codes = tl.load(weight + weight_rows * INPUTS + at[None, :])
                inputs = tl.load(x + at[:, None], live[None, :], other=0.0)
                totals = dot(round_to(_from_float8(codes) * scale, inputs.dtype), inputs, totals)
        elif GROUP:
            lanes = tl.arange(0, _PLANE)
            words = tl.load(weight + weight_rows * (INPUTS // 8) + step * _PLANE + lanes[None, :])
            for part in tl.static_range(_CHUNK // GROUP):
                at_group = weight_rows * (INPUTS // GROUP) + step * (_CHUNK // GROUP) + part
                scale, zero = _scale_and_zero(tl.load(groups + at_group))
                for plane in tl.static_range(part * GROUP // _PLANE, (part + 1) * GROUP // _PLANE):
                    at = step * _CHUNK + plane * _PLANE + lanes[:, None]
                    inputs = tl.load(x + at, live[None, :], other=0.0)
                    weights = round_to(_centred(words, zero, plane) * scale, inputs.dtype)
                    totals = dot(weights, inputs, totals)
        else:
            at = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
            inside = (at < INPUTS) | (INPUTS % TILE_INPUTS == 0)
            weights = tl.load(
                weight + weight_rows * INPUTS + at[None, :], inside[None, :], other=0.0
            )
            inputs = tl.load(x + at[:, None], inside[:, None] & live[None, :], other=0.0)
            totals = dot(weights.to(inputs.dtype), inputs, totals)
    tile_rows += split * rows
    _finish(
        tl.trans(totals), tile_rows, live, first_column, bias, residual, out, OUTPUTS, ACTIVATION
    )


@triton.jit
def _find_tile(
    counts: tl.tensor, tile: tl.tensor, PADDED_EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's expert, the tile's start in `order`, and the end of that expert's rows."""
    experts = tl.arange(0, PADDED_EXPERTS)
    rows = tl.load(counts + experts)
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    first = tl.sum(tl.where(before, rows - tiles * TILE_ROWS, 0)) + tile * TILE_ROWS
    return expert, first, tl.sum(tl.where(experts <= expert, rows, 0))


@triton.jit(do_not_specialize=["splits"])
def finish_sums(
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Reduces partial sums of [splits, rows, COLUMNS], and applies the epilogue."""
    row, rows = tl.program_id(0) + tl.arange(0, 1), tl.num_programs(0)
    first_column = tl.program_id(1) * TILE_COLUMNS
    columns = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    totals = tl.zeros((1, TILE_COLUMNS), tl.float32)
    for split in range(splits):
        at = (split * rows + row).to(tl.int64)[:, None] * COLUMNS + columns
        totals += tl.load(sums + at, columns < COLUMNS, other=0.0).to(tl.float32)
    _finish(totals, row, row < rows, first_column, bias, residual, out, OUTPUTS, ACTIVATION)


@triton.jit
def dequantise(
    weight: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    chunk_count: tl.tensor,
    GROUP: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    chunks = tl.program_id(0).to(tl.int64) * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    inside = chunks < chunk_count
    if weight.dtype.element_ty == tl.int8:
        for part in tl.static_range(_CHUNK // GROUP):
            at = chunks * _CHUNK + part * GROUP + tl.arange(0, GROUP)[None, :]
            scale = tl.load(groups + chunks * (_CHUNK // GROUP) + part, inside)
            weights = _from_float8(tl.load(weight + at, inside)) * scale
            tl.store(out + at, round_to(weights, out.dtype.element_ty), inside)
    else:
        lanes = tl.arange(0, _PLANE)[None, :]
        words = tl.load(weight + chunks * _PLANE + lanes, inside)
        for plane in tl.static_range(8):
            at_group = chunks * (_CHUNK // GROUP) + plane * _PLANE // GROUP
            scale, zero = _scale_and_zero(tl.load(groups + at_group, inside))
            weights = round_to(_centred(words, zero, plane) * scale, out.dtype.element_ty)
            tl.store(out + chunks * _CHUNK + plane * _PLANE + lanes, weights, inside)


@triton.jit
def _from_float8(codes: tl.tensor) -> tl.tensor:
    """Returns the e4m3 values / FLOAT8_FACTOR. The mask clears the shifted copy of the sign."""
    halves = (codes.to(tl.int16) << 7) & ~0x4000
    return halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scale_and_zero(group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (group & -16).to(tl.float32, bitcast=True), (group & 15).to(tl.float32)


@triton.jit
def _centred(words: tl.tensor, zero: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """Returns code - zero exactly, without a slow int-to-float conversion.

    The nibble stays in place, and is ORed with a float exponent that makes its lowest bit worth 1.
    """
    DROPPED: tl.constexpr = 0 if PLANE < 5 else 12  # A mantissa has room for five nibbles.
    SHIFT: tl.constexpr = 4 * PLANE - DROPPED
    biased_zero = zero + 2 ** (23 - SHIFT)
    # The exponent is not a constant, so that the AND and the OR compile to one instruction.
    exponent = biased_zero.to(tl.int32, bitcast=True) & -(1 << 23)
    biased_code = ((words >> DROPPED) & (15 << SHIFT)) | exponent
    return biased_code.to(tl.float32, bitcast=True) - biased_zero


@triton.jit
def _finish(
    sums: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_column: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The epilogue: stores activation(sums + bias) + residual."""
    ROWS: tl.constexpr = sums.shape[0]
    WIDTH: tl.constexpr = sums.shape[1]
    columns = first_column + tl.arange(0, WIDTH)[None, :]
    if bias is not None:
        biased = columns < (2 * OUTPUTS if ACTIVATION == _SWIGLU else OUTPUTS)
        sums += tl.load(bias + columns, biased, other=0.0)
    if ACTIVATION == _SWIGLU:
        gate, up = tl.split(tl.reshape(sums, (ROWS, WIDTH // 2, 2)))
        sums = gate * sigmoid(gate) * up
        columns = first_column // 2 + tl.arange(0, WIDTH // 2)[None, :]
    elif ACTIVATION == _GELU_TANH:
        sums *= sigmoid(1.5957691216057308 * (sums + 0.044715 * sums * sums * sums))
    at = rows.to(tl.int64)[:, None] * OUTPUTS + columns
    inside = live[:, None] & (columns < OUTPUTS)
    if residual is not None:
        sums += tl.load(residual + at, inside, other=0.0)
    tl.store(out + at, round_to(sums, out.dtype.element_ty), inside)
