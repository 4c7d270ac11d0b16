"""Quantizes weights to int16 or int8 for csrc/integers.h, with one scale for each output."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

GROUP_INPUTS = 128
BYTE_OFFSET = 128
# The largest L2 norm of a group of weights. A group of inputs has a norm of at most 32767, so their
# dot product fits in int32, with a margin for rounding.
_MAX_GROUP_NORM = 65000
_MAX_INT16_WEIGHT = 12287  # This plus the largest input (20479) fits in int16.
_MIN_SCALE = 2.0**-100  # For an output whose weights are all 0.
_POWERS = np.array([sign << shift for sign in (1, -1) for shift in range(8)], np.int16)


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


def pack_int12(levels: NDArray[np.int16]) -> NDArray[np.uint32]:
    """Packs each 8 weights of a row in 3 words. They must have at most 8 significant bits."""
    magnitudes = np.abs(levels)
    shifts = (magnitudes > 255).view(np.uint8)
    for shift in range(1, 6):
        shifts += magnitudes > 255 << shift
    codes = _interleave(shifts | (levels < 0).view(np.uint8) * 8)
    mantissas = _interleave((magnitudes >> shifts).astype(np.uint8))
    words = codes[..., 0] | codes[..., 1] << 4, mantissas[..., 0], mantissas[..., 1]
    return np.stack(words, 2).reshape(len(levels), -1)


def unpack_int12(words: NDArray[np.integer]) -> NDArray[np.int16]:
    packed = words.view(np.uint8).reshape(len(words), -1, 3, 4)[..., [0, 2, 1, 3]]
    codes = packed[:, :, :1] >> np.array([[0], [4]], np.uint8) & 15
    levels: NDArray[np.int16] = packed[:, :, 1:] * _POWERS[codes]
    return levels.reshape(len(words), -1)


def _interleave(values: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Orders each word's bytes as 0, 2, 1, 3: the kernel takes the even ones, then the odd."""
    words = values.view(np.uint32)
    swapped = (words ^ words >> 8) & 0xFF00
    return (words ^ swapped ^ swapped << 8).view(np.uint32).reshape(len(values), -1, 2)


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns uint8 weights, with BYTE_OFFSET added, and scales."""
    weight_fp32 = weight.float()
    scales = (_abs_max(weight_fp32) / 127).clamp(min=_MIN_SCALE)
    return (weight_fp32 / scales[:, None]).round_().add_(BYTE_OFFSET).to(torch.uint8), scales


def _abs_max(weight: Tensor) -> Tensor:
    return torch.maximum(weight.amax(1), -weight.amin(1))
