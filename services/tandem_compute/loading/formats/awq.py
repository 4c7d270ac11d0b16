"""AWQ's GEMM layout. A word holds one input of eight outputs, in NIBBLE_ORDER."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tandem_compute.loading.formats.base import Expected, FourBitFormat, Part, index
from tandem_compute.matrices import NIBBLE_OF, NIBBLE_ORDER, Quantized, unpack
from tandem_core.errors import StartupError


class Awq(FourBitFormat):
    codes = "qweight"

    def shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        return 8 * columns, rows

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self.group_count(inputs)
        return {
            "qweight": Expected((inputs, outputs // 8), torch.int32),
            "qzeros": Expected((groups, outputs // 8), torch.int32),
            "scales": Expected((groups, outputs)),
        }

    def group_size(self, part: Part) -> int:
        if part.inputs % self.scheme.inputs or part.outputs % 8:
            raise StartupError(
                f"The model's {part.layer} has {part.inputs} inputs and {part.outputs} outputs. "
                f"AWQ needs whole groups of {self.scheme.inputs} inputs, and outputs in eights."
            )
        return super().group_size(part)

    def read(self, tensors: Mapping[str, Tensor], part: Part) -> Quantized:
        groups = self.stored_groups(part, self.group_size(part))
        # Read the whole words that cover the rows, and then select.
        first, end = min(part.rows) // 8, max(part.rows) // 8 + 1
        covering = from_gemm(
            tensors["qweight"][index(part.columns), first:end],
            tensors["qzeros"][groups, first:end],
            tensors["scales"][groups, 8 * first : 8 * end],
        )
        return covering[index(part.rows, origin=8 * first)]


def from_gemm(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Quantized:
    by_input = qweight.unflatten(0, (-1, 8)).transpose(0, 1)[list(NIBBLE_ORDER)]
    by_output = _transpose_nibbles(by_input)[NIBBLE_OF]
    return Quantized(
        by_output.permute(2, 0, 1).flatten(0, 1).contiguous(),
        unpack(qzeros).T.contiguous(),
        scales.T.to(torch.float16, memory_format=torch.contiguous_format, copy=True),
    )


def _transpose_nibbles(words: Tensor) -> Tensor:
    """Transposes 8x8 nibbles in place: nibble j of words[i] swaps with nibble i of words[j]."""
    # Swap the off-diagonal 4x4 blocks, then the 2x2 blocks, and then single nibbles.
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.unflatten(0, (-1, 2, side)).unbind(1)
        difference = (upper >> 4 * side).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference.bitwise_left_shift_(4 * side)
    return words
