"""A sigmoid gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_compute.gpu.arithmetic import round_to, sigmoid
from tandem_compute.gpu.device import Gpu, ceil_div
from tandem_compute.ops import checked

_TILE = 1024


def gate(
    gpu: Gpu, dtype: torch.dtype, x: Tensor, logits: Tensor, residual: Tensor | None
) -> Tensor:
    """The result has the dtype of `residual`, or without it that of `x`."""
    (rows, width), has_one_logit = x.shape, logits.shape[1] == 1
    stride = logits.stride(0)
    out = gpu.empty(rows, width, dtype=(x if residual is None else residual).dtype)
    gpu.launch(
        gate_rows,
        (rows, ceil_div(width, _TILE)),
        checked(x, rows, width, dtype=dtype),
        checked(logits, rows, 1 if has_one_logit else width, row_stride=stride, dtype=dtype),
        None if residual is None else checked(residual, rows, width, dtype=dtype),
        out,
        stride,
        WIDTH=width,
        LOGIT_STEP=0 if has_one_logit else 1,
        TILE=_TILE,
    )
    return out


@triton.jit
def gate_rows(
    x: tl.tensor,
    logits: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    logit_stride: tl.tensor,
    WIDTH: tl.constexpr,
    LOGIT_STEP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = row * WIDTH + columns, columns < WIDTH
    logit = tl.load(logits + row * logit_stride + columns * LOGIT_STEP, inside).to(tl.float32)
    result = tl.load(x + at, inside).to(tl.float32) * sigmoid(logit)
    if residual is not None:
        result += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, round_to(result, out.dtype.element_ty), inside)
