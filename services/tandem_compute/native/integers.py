"""Quantizes weights to int16 or int8 for csrc/integers.h, with one scale for each output."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP_INPUTS = 128
BYTE_OFFSET = 128
# The largest L2 norm of a group of weights. A group of inputs has a norm of at most 32767, so their
# dot product fits in int32, with a margin for rounding.
_MAX_GROUP_NORM = 65000
_MAX_INT16_WEIGHT = 12287  # This plus the largest input (20479) fits in int16.
_MIN_SCALE = 2.0**-100  # For an output whose weights are all 0.


def quantize_int16(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int16 weights, and scales that are powers of two.

    So a bf16 weight stays exact, unless it is far smaller than the others in its row.
    """
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP_INPUTS))
    max_norm = padded.unflatten(1, (-1, GROUP_INPUTS)).norm(dim=2).amax(1)
    min_scales = torch.maximum(max_norm / _MAX_GROUP_NORM, _abs_max(padded) / _MAX_INT16_WEIGHT)
    scales = min_scales.clamp(min=_MIN_SCALE).log2().ceil().exp2()
    levels = padded.div_(scales[:, None]).round_()[:, : weight.shape[1]]
    return levels.to(torch.int16), scales


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns uint8 weights, with BYTE_OFFSET added, and scales."""
    weight_fp32 = weight.float()
    scales = (_abs_max(weight_fp32) / 127).clamp(min=_MIN_SCALE)
    return (weight_fp32 / scales[:, None]).round_().add_(BYTE_OFFSET).to(torch.uint8), scales


def _abs_max(weight: Tensor) -> Tensor:
    return torch.maximum(weight.amax(1), -weight.amin(1))
