"""Packs weights into panels for the C kernels. csrc/panels.h describes the layout."""

import math
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.awq import Matrix, Quantized
from tandem_compute.native import integers
from tandem_compute.native.library import Format, LinearArguments
from tandem_compute.native.memory import Arena
from tandem_compute.ops import Activation

_INPUT_MULTIPLE = 32
# Pack this many weights at a time. A full copy of the embedding table would double peak memory.
_WEIGHTS_AT_ONCE = 1 << 18
_DTYPES = {
    Format.FLOAT32: torch.float32,
    Format.BF16: torch.bfloat16,
    Format.INT16: torch.int16,
    Format.INT8: torch.uint8,
}


class Precision(Enum):
    """The format that bf16 weights are converted to, and the bits of each activation."""

    BF16 = Format.BF16, 32
    INT16 = Format.INT16, 16
    INT8_WEIGHTS = Format.INT8, 16
    INT8 = Format.INT8, 8


@dataclass(frozen=True, slots=True)
class PackedLayer:
    words: Tensor  # int32 [panels, words of one output, outputs in a panel]
    scales: Tensor | None
    # Everything but `x`, `rows`, `residual` and `out`. The Packer's arena owns what it points to.
    arguments: LinearArguments

    def rows(self, outputs: Tensor) -> Tensor:
        """Unpacks some rows of the weight to float32, for an embedding lookup."""
        size = self.words.shape[2]
        found = self.words[outputs // size, :, outputs % size].contiguous()
        stored, inputs = self.arguments.format, self.arguments.inputs
        rows = found.view(_DTYPES[stored])[:, :inputs].float().contiguous()
        if stored == Format.INT8:
            rows -= integers.BYTE_OFFSET
        return rows if self.scales is None else rows * self.scales[outputs, None]


class Packer:
    def __init__(self, lanes: int, precision: Precision) -> None:
        self._panel_outputs = 2 * lanes
        self._bf16_target, self._input_bits = precision.value
        self._arena = Arena()

    def pack(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> PackedLayer:
        stored = self._format_of(weight)
        # With SWIGLU, the first half of a panel has gate outputs and the second has up outputs.
        parts = 2 if activation is Activation.SWIGLU else 1
        outputs, inputs = weight.shape[0] // parts, weight.shape[1]
        size = self._panel_outputs // parts
        count = math.ceil(outputs / size)
        step = math.ceil(_WEIGHTS_AT_ONCE / (size * inputs))
        words_per_output = _encode(weight[:1], stored)[0].shape[1]
        panels = self._arena.take(count, words_per_output, parts, size, dtype=torch.int32)
        scales, biases = self._arena.take(2, count, 1, parts, size)
        for part in range(parts):
            for panel in range(0, count, step):
                first, end = part * outputs + panel * size, (part + 1) * outputs
                rows = slice(first, min(first + step * size, end))
                words, row_scales = _encode(weight[rows], stored)
                _copy_to_panels(words, panels[panel : panel + step, :, part])
                if row_scales is not None:
                    _copy_to_panels(row_scales, scales[panel : panel + step, :, part])
                if bias is not None:
                    _copy_to_panels(bias[rows], biases[panel : panel + step, :, part])
        has_scales = stored in (Format.INT16, Format.INT8)
        arguments = LinearArguments(
            bias=None if bias is None else biases.data_ptr(),
            weight=panels.data_ptr(),
            scales=scales.data_ptr() if has_scales else None,
            inputs=inputs,
            padded_inputs=math.ceil(inputs / _INPUT_MULTIPLE) * _INPUT_MULTIPLE,
            outputs=outputs,
            panels=count,
            format=stored,
            activation=activation,
            group_size=weight.group_size if isinstance(weight, Quantized) else 0,
            input_bits=self._input_bits,
        )
        return PackedLayer(panels.flatten(2), scales.flatten() if has_scales else None, arguments)

    def _format_of(self, weight: Matrix) -> Format:
        if isinstance(weight, Quantized):
            return Format.AWQ
        if weight.dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(f"The kernels take bfloat16 or float32, not {weight.dtype}.")
        return self._bf16_target if weight.dtype == torch.bfloat16 else Format.FLOAT32


def _copy_to_panels(values: Tensor, panels: Tensor) -> None:
    """Copies [outputs, ...] into [panels, ..., outputs in a panel], padded with zeros."""
    size = panels.shape[2]
    padded = functional.pad(values.view(len(values), -1), (0, 0, 0, -len(values) % size))
    panels.copy_(padded.unflatten(0, (-1, size)).transpose(1, 2))


def _encode(weight: Matrix, stored: Format) -> tuple[Tensor, Tensor | None]:
    """Returns each output's weights as int32 words, and its scale for an integer format."""
    if isinstance(weight, Quantized):
        # A float16 scale leaves the low bits of a float32 at 0, so the zero point goes there.
        trailers = _as_words(weight.scales.float()) | weight.zeros
        groups = weight.words.unflatten(1, (-1, weight.group_size // 8))
        return torch.cat([groups, trailers[..., None]], dim=2).flatten(1), None
    if padding := -weight.shape[1] % _INPUT_MULTIPLE:
        weight = functional.pad(weight, (0, padding))
    if stored in (Format.FLOAT32, Format.BF16):
        return _as_words(weight), None
    quantize = integers.quantize_int16 if stored == Format.INT16 else integers.quantize_int8
    levels, scales = quantize(weight)
    return _as_words(levels), scales


def _as_words(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.int32)
