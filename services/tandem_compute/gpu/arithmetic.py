"""Helpers for the Triton kernels, with workarounds for bugs in Triton's interpreter."""

import triton
import triton.language as tl

from tandem_compute.gpu.device import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest value of DTYPE."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:  # The interpreter would truncate.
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
        # The interpreter's tl.dot is wrong in bf16, and its bits depend on a row's position.
        total += tl.sum(left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))
