"""The vision tower's elementwise kernels. Each computes in float32, and keeps its input's dtype.

No kernel takes the number of rows, so a new picture size never compiles anything.
"""

import triton
import triton.language as tl
from torch import Tensor

from tandem_compute.gpu.arithmetic import round_to
from tandem_compute.gpu.device import Gpu, ceil_div, next_power_of_two

_ACTIVATION_COLUMNS = 1024


def add_and_norm(
    gpu: Gpu, x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> Tensor:
    """Adds `addend` to `x` in place, and returns the sum's layer norm, or RMS norm if no bias."""
    rows, width = len(x), len(weight)
    out, padded = x.new_empty(rows, width), next_power_of_two(width)
    gpu.launch(
        add_and_normalise,
        (rows,),
        _dense(x, rows, width),
        None if addend is None else _dense(addend, rows, width),
        _dense(weight, width),
        None if bias is None else _dense(bias, width),
        out,
        float(epsilon),
        WIDTH=width,
        PADDED=padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out


def rotate(gpu: Gpu, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Applies RoPE in place to the queries and keys of [rows, 3, heads, head_dim]."""
    (rows, pairs), heads = cos.shape, qkv.shape[2]
    gpu.launch(
        rotate_queries_and_keys,
        (rows,),
        _dense(qkv, rows, 3, heads, 2 * pairs),
        _dense(cos, rows, pairs),
        _dense(sin, rows, pairs),
        HEADS=heads,
        PAIRS=pairs,
        PADDED_HEADS=next_power_of_two(2 * heads),
        PADDED_PAIRS=next_power_of_two(pairs),
    )


def swish(gpu: Gpu, x: Tensor, beta: float, *, is_gated: bool) -> Tensor:
    """x * sigmoid(beta * x). If gated, a row is the gate and then the values that it multiplies."""
    rows, parts = len(x), 2 if is_gated else 1
    width = x.shape[1] // parts
    out = x.new_empty(rows, width)
    gpu.launch(
        apply_swish,
        (rows, ceil_div(width, _ACTIVATION_COLUMNS)),
        _dense(x, rows, parts * width),
        out,
        BETA=beta,
        PARTS=parts,
        WIDTH=width,
        BLOCK=_ACTIVATION_COLUMNS,
    )
    return out


def _dense(tensor: Tensor, *shape: int) -> Tensor:
    """Kernels take raw pointers and check nothing."""
    if tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"A kernel needs a dense tensor of {list(shape)}, and got {list(tensor.shape)} with "
            f"strides {tensor.stride()}."
        )
    return tensor


@triton.jit
def add_and_normalise(
    x: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if addend is not None:
        row += tl.load(addend + at, inside, other=0.0).to(tl.float32)
        tl.store(x + at, round_to(row, x.dtype.element_ty), inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    row *= tl.load(weight + columns, inside).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + at, round_to(row, out.dtype.element_ty), inside)


@triton.jit
def rotate_queries_and_keys(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads, pairs = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_PAIRS)[None, :]
    inside = (heads < 2 * HEADS) & (pairs < PAIRS)  # The keys' heads follow the queries'.
    at = qkv + (row * 3 * HEADS + heads) * 2 * PAIRS + pairs
    first = tl.load(at, inside).to(tl.float32)
    second = tl.load(at + PAIRS, inside).to(tl.float32)
    cosines = tl.load(cos + row * PAIRS + pairs, pairs < PAIRS)
    sines = tl.load(sin + row * PAIRS + pairs, pairs < PAIRS)
    # In a small block several threads load one value. None may store before all have loaded it.
    tl.debug_barrier()
    tl.store(at, round_to(first * cosines - second * sines, qkv.dtype.element_ty), inside)
    tl.store(at + PAIRS, round_to(second * cosines + first * sines, qkv.dtype.element_ty), inside)


@triton.jit
def apply_swish(
    x: tl.tensor,
    out: tl.tensor,
    BETA: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = x + row * PARTS * WIDTH + columns
    gate = tl.load(at, inside).to(tl.float32)
    result = gate * tl.sigmoid(BETA * gate)
    if PARTS == 2:
        result *= tl.load(at + WIDTH, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, round_to(result, out.dtype.element_ty), inside)
