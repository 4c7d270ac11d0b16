"""GPTQ's layout. A word of `qweight` holds eight inputs, and one of `qzeros` eight outputs."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tandem_compute.loading.formats.base import (
    Expected,
    FourBitFormat,
    Part,
    in_nibble_order,
    index,
    nibbles,
)
from tandem_compute.matrices import Quantized
from tandem_core.errors import StartupError


class Gptq(FourBitFormat):
    codes = "qweight"
    placeholders = ("bias",)  # AutoGPTQ gives every layer one.

    def shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        return columns, 8 * rows

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self.group_count(inputs)
        return {
            "qweight": Expected((math.ceil(inputs / 8), outputs), torch.int32),
            "qzeros": Expected((groups, math.ceil(outputs / 8)), torch.int32),
            "scales": Expected((groups, outputs)),
            "g_idx": Expected((inputs,), torch.int32, is_optional=True),
        }

    def read(self, tensors: Mapping[str, Tensor], part: Part) -> Quantized:
        rows, columns = index(part.rows), part.columns
        order = tensors.get("g_idx")
        if order is not None and (order[index(columns)] != self.stored_groups(part, 1)).any():
            raise StartupError(
                f"The model's {part.layer}.g_idx shows GPTQ's act-order (desc_act), which is not "
                "supported. Take a checkpoint without it."
            )
        groups = self.stored_groups(part, self.group_size(part))
        return Quantized(
            in_nibble_order(tensors["qweight"][columns.start // 8 : columns.stop // 8, rows].T),
            self._zeros(tensors["qzeros"][groups])[:, rows].T.contiguous(),
            tensors["scales"][groups][:, rows].T.contiguous(),
        )

    def _zeros(self, words: Tensor) -> Tensor:
        """The two offsets differ only at a zero point of 0, which borrows from the next nibble."""
        if self.scheme.zero_offset == "word":
            return nibbles(words + 0x11111111)
        if self.scheme.zero_offset == "nibble":
            return (nibbles(words) + 1) & 15
        return nibbles(words)
