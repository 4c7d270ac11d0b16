"""RMS norm."""

import triton
import triton.language as tl
from torch import Tensor

from tandem_compute.gpu.device import Gpu, next_power_of_two
from tandem_compute.ops import checked


def rms_norm(
    gpu: Gpu, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None
) -> Tensor:
    rows, width = len(x), len(weight)
    out, padded = gpu.empty(rows, width), next_power_of_two(width)
    gpu.launch(
        normalise_rows,
        (rows,),
        checked(x, rows, width),
        checked(weight, width),
        None if residual is None else checked(residual, rows, width),
        out,
        float(epsilon),
        WIDTH=width,
        PADDED=padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out


@triton.jit
def normalise_rows(
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, other=0.0)
    weights = tl.load(weight + columns, inside)
    result = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * weights
    if residual is not None:
        result += tl.load(residual + at, inside)
    tl.store(out + at, result, inside)
