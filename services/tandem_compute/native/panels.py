"""Packs weights into panels for the C kernels. csrc/panels.h describes the layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tandem_compute.matrices import FLOAT8_FACTOR, Float8, Matrix, Quantized
from tandem_compute.native import integers
from tandem_compute.native.library import Format, LinearArguments
from tandem_compute.native.memory import Arena
from tandem_compute.ops import Activation

_INPUT_MULTIPLE = 32
# Pack this many weights at a time. A full copy of the embedding table would double peak memory.
_WEIGHTS_AT_ONCE = 1 << 18
_DECODERS: dict[int, Callable[[NDArray[np.int32]], NDArray[np.number]]] = {
    Format.FLOAT32: lambda words: words.view(np.float32),
    Format.BF16: lambda words: (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32),
    Format.INT16: lambda words: words.view(np.int16),
    Format.INT12: integers.unpack_int12,
    Format.INT8: lambda words: words.view(np.uint8).astype(np.int16) - integers.BYTE_OFFSET,
}


class Precision(Enum):
    """The format that bf16 weights are converted to, and the bits of each activation."""

    BF16 = Format.BF16, 32
    INT16 = Format.INT16, 16
    INT12 = Format.INT12, 16  # The results of INT16, from a quarter less memory.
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
        # In numpy, whose calls cost less than torch's. Every decode step comes here.
        ids, words, stored = outputs.numpy(), self.words.numpy(), self.arguments.format
        found = np.ascontiguousarray(words[ids // words.shape[2], :, ids % words.shape[2]])
        rows = _DECODERS[stored](found)[:, : self.arguments.inputs].astype(np.float32)
        if self.scales is not None:
            rows *= self.scales.numpy()[ids, None]
        return torch.from_numpy(rows)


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
        group_size = 0 if isinstance(weight, Tensor) else weight.group_size
        if stored == Format.FLOAT8:
            for some in panels.flatten(2).split(step):
                _order_by_input(some.unflatten(1, (-1, 1 + group_size // 4))[:, :, 1:])
        multiple = max(group_size, _INPUT_MULTIPLE)
        has_scales = stored in (Format.INT16, Format.INT12, Format.INT8)
        arguments = LinearArguments(
            bias=None if bias is None else biases.data_ptr(),
            weight=panels.data_ptr(),
            scales=scales.data_ptr() if has_scales else None,
            inputs=inputs,
            padded_inputs=math.ceil(inputs / multiple) * multiple,
            outputs=outputs,
            panels=count,
            format=stored,
            activation=activation,
            group_size=group_size,
            input_bits=self._input_bits,
        )
        return PackedLayer(panels.flatten(2), scales.flatten() if has_scales else None, arguments)

    def _format_of(self, weight: Matrix) -> Format:
        if isinstance(weight, Quantized):
            return Format.AWQ
        if isinstance(weight, Float8):
            return Format.FLOAT8
        if weight.dtype not in (torch.bfloat16, torch.float32):
            raise ValueError(f"The kernels take bfloat16 or float32, not {weight.dtype}.")
        return self._bf16_target if weight.dtype == torch.bfloat16 else Format.FLOAT32


def _copy_to_panels(values: Tensor, panels: Tensor) -> None:
    """Copies [outputs, ...] into [panels, ..., outputs in a panel], padded with zeros."""
    size = panels.shape[2]
    padded = functional.pad(values.view(len(values), -1), (0, 0, 0, -len(values) % size))
    panels.copy_(padded.unflatten(0, (-1, size)).transpose(1, 2))


def _order_by_input(words: Tensor) -> None:
    """Turns the bytes of words [..., outputs] from [outputs, 4] into [4, outputs], in place."""
    by_input = torch.stack([(words >> shift).to(torch.uint8) for shift in (0, 8, 16, 24)], -2)
    words.copy_(by_input.flatten(-2).view(torch.int32))


def _encode(weight: Matrix, stored: Format) -> tuple[Tensor, Tensor | None]:
    """Returns each output's weights as int32 words, and its scale for an integer format."""
    if isinstance(weight, Quantized):
        trailers = weight.scales_and_zeros()
        groups = weight.words.unflatten(1, (-1, weight.group_size // 8))
        return torch.cat([groups, trailers[..., None]], dim=2).flatten(1), None
    if isinstance(weight, Float8):
        codes = functional.pad(weight.codes, (0, -weight.shape[1] % weight.group_size))
        groups = _as_words(codes).unflatten(1, (-1, weight.group_size // 4))
        headers = _as_words(weight.scales * FLOAT8_FACTOR)
        return torch.cat([headers[..., None], groups], dim=2).flatten(1), None
    if padding := -weight.shape[1] % _INPUT_MULTIPLE:
        weight = functional.pad(weight, (0, padding))
    if stored in (Format.FLOAT32, Format.BF16):
        return _as_words(weight), None
    quantize = integers.quantize_int8 if stored == Format.INT8 else integers.quantize_int16
    levels, scales = quantize(weight)
    if stored == Format.INT12:
        levels = torch.from_numpy(integers.pack_int12(levels.numpy()))
    return _as_words(levels), scales


def _as_words(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.int32)
