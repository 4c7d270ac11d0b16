"""FP8 (e4m3) weights, with one scale for the tensor, for each output, or for each block."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem_compute.loading.formats.base import Expected, Format, Part, index
from tandem_compute.matrices import LARGEST_GROUP, SMALLEST_GROUP, Float8
from tandem_core.errors import StartupError
from tandem_core.model.quantization import WHOLE

# Both multiply the weight, despite the second one's name.
SCALE_NAMES = "weight_scale", "weight_scale_inv"
_SIGN, _NAN = 0x80, 0x7F


@dataclass(frozen=True)
class Fp8(Format):
    scale_name: str
    scale_dims: int  # Tools leave out the last dims of the scales where those are 1.
    codes = "weight"
    placeholders = ("weight_zero_point",)

    @property
    def marker(self) -> str:
        return self.scale_name

    @property
    def split_multiple(self) -> int:
        return 1 if self.scheme.inputs == WHOLE else super().split_multiple

    def shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        blocks = self._blocks(outputs, inputs)
        is_droppable = math.prod(blocks[self.scale_dims :]) == 1
        return {
            "weight": Expected((outputs, inputs), torch.float8_e4m3fn),
            self.scale_name: Expected(blocks[: self.scale_dims] if is_droppable else blocks),
        }

    def read(self, tensors: Mapping[str, Tensor], part: Part) -> Float8:
        size = self._group_size(part)
        scales = tensors[self.scale_name].reshape(self._blocks(part.outputs, part.inputs))
        blocks = torch.tensor(part.rows) // (self.scheme.outputs or part.outputs)
        codes = tensors["weight"].view(torch.uint8)[index(part.rows), index(part.columns)]
        # The kernels would read a NaN as 480.
        if (codes | _SIGN).max() == _SIGN | _NAN:
            raise StartupError(f"The model's {part.layer}.weight holds NaN. The file is damaged.")
        return Float8(
            codes.clone(memory_format=torch.contiguous_format),
            scales.float()[:, self.stored_groups(part, size)][blocks],
            size,
        )

    def empty(self, part: Part) -> Float8:
        size, rows, columns = self._group_size(part), len(part.rows), len(part.columns)
        return Float8(
            torch.empty(rows, columns, dtype=torch.uint8, device="meta"),
            torch.empty(rows, math.ceil(columns / size), device="meta"),
            size,
        )

    def _blocks(self, outputs: int, inputs: int) -> tuple[int, int]:
        return math.ceil(outputs / (self.scheme.outputs or outputs)), self.group_count(inputs)

    def _group_size(self, part: Part) -> int:
        """The largest group that lies within one block, and that needs the least padding."""
        padded = math.ceil(len(part.columns) / SMALLEST_GROUP) * SMALLEST_GROUP
        start = 0 if self.scheme.inputs == WHOLE else part.columns.start
        size = math.gcd(LARGEST_GROUP, self.scheme.inputs, start, padded)
        if size < SMALLEST_GROUP:
            raise StartupError(
                f"The FP8 blocks of the model's {part.layer} cannot be split at input {start}. "
                "Use another --tensor-parallel-size."
            )
        return size
