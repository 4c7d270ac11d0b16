"""The 4-bit layout of compressed-tensors. Codes and zero points are stored with 8 added."""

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


class PackQuantized(FourBitFormat):
    codes = "weight_packed"
    placeholders = ("weight_zero_point",)

    def shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, 8 * columns

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self.group_count(inputs)
        expected = {
            "weight_packed": Expected((outputs, math.ceil(inputs / 8)), torch.int32),
            "weight_scale": Expected((outputs, groups)),
        }
        if self.scheme.has_zeros:
            expected["weight_zero_point"] = Expected((math.ceil(outputs / 8), groups), torch.int32)
        return expected

    def read(self, tensors: Mapping[str, Tensor], part: Part) -> Quantized:
        rows, columns = index(part.rows), part.columns
        groups = self.stored_groups(part, self.group_size(part))
        scales = tensors["weight_scale"][rows][:, groups]
        if self.scheme.has_zeros:
            zeros = nibbles(tensors["weight_zero_point"].T[groups])[:, rows].T.contiguous()
        else:
            zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
        words = tensors["weight_packed"][rows, columns.start // 8 : columns.stop // 8]
        return Quantized(in_nibble_order(words), zeros, scales)
