"""Arithmetic that kernels share. It also steps round what Triton's interpreter gets wrong."""

import triton
import triton.language as tl

from tandem_compute.gpu.card import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The nearest value of DTYPE."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:  # Its conversion cuts bits off.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        result = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + left @ right, summed in float32."""
    if _INTERPRETED:
        # Its own product is wrong in bf16, and gives a row other bits in another place in a tile.
        total += tl.sum(left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))
