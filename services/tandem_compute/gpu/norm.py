"""RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_compute.gpu.arithmetic import round_to
from tandem_compute.gpu.device import Gpu, next_power_of_two
from tandem_compute.ops import checked


def rms_norm(
    gpu: Gpu,
    dtype: torch.dtype,
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    *,
    update: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns x + update, and norm(x + update) * weight + residual.

    The second is in `dtype`, unless it has a residual. The residual stream is always float32.
    """
    rows, width = len(x), len(weight)
    total = x if update is None else gpu.empty(rows, width)
    out = gpu.empty(rows, width, dtype=dtype if residual is None else torch.float32)
    padded = next_power_of_two(width)
    gpu.launch(
        normalise_rows,
        (rows,),
        checked(x, rows, width, dtype=dtype),
        None if update is None else checked(update, rows, width, dtype=dtype),
        checked(weight, width),
        None if residual is None else checked(residual, rows, width),
        total,
        out,
        float(epsilon),
        WIDTH=width,
        PADDED=padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return total, out


@triton.jit
def normalise_rows(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    weights = tl.load(weight + columns, inside)
    if update is not None:
        row += tl.load(update + at, inside, other=0.0).to(tl.float32)
        tl.store(total + at, row, inside)
    result = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * weights
    if residual is not None:
        result += tl.load(residual + at, inside)
    tl.store(out + at, round_to(result, out.dtype.element_ty), inside)
