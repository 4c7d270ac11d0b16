"""AWQ's 4-bit weights, and the Matrix type, which is either those or a plain tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tandem_core.errors import StartupError

# AWQ packs eight values in an int32. Nibble i, from the lowest, holds value NIBBLE_ORDER[i].
NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_NIBBLE_OF = [NIBBLE_ORDER.index(value) for value in range(8)]


@dataclass(frozen=True, slots=True)
class Quantized:
    """An AWQ weight: (code - zero) * scale, with one zero and scale for each group of inputs.

    The first dim is the outputs, as in nn.Linear. So a layer can be sliced or fused while packed.
    """

    words: Tensor  # int32 [outputs, inputs / 8]. A word holds eight codes, in NIBBLE_ORDER.
    zeros: Tensor  # uint8 [outputs, groups]
    scales: Tensor  # float16 [outputs, groups]

    @classmethod
    def from_gemm(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Self:
        """Converts from AWQ's GEMM layout, in which `qweight` is [inputs, outputs / 8]."""
        by_input = qweight.unflatten(0, (-1, 8)).transpose(0, 1)[list(NIBBLE_ORDER)]
        by_output = _transpose_nibbles(by_input)[_NIBBLE_OF]
        return cls(
            by_output.permute(2, 0, 1).flatten(0, 1).contiguous(),
            unpack(qzeros).T.contiguous(),
            scales.T.to(torch.float16, memory_format=torch.contiguous_format, copy=True),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), 8 * self.words.shape[1]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.zeros.nbytes + self.scales.nbytes

    def __getitem__(self, outputs: slice | Tensor) -> Self:
        return type(self)(self.words[outputs], self.zeros[outputs], self.scales[outputs])

    def to(self, device: torch.device) -> Self:
        return type(self)(self.words.to(device), self.zeros.to(device), self.scales.to(device))

    def dequantized(self) -> Tensor:
        codes = unpack(self.words).unflatten(1, (-1, self.group_size)).float()
        weight: Tensor = codes.sub_(self.zeros[..., None]).mul_(self.scales[..., None])
        return weight.flatten(1)


Matrix = Tensor | Quantized  # [outputs, inputs]


def unpack(words: Tensor) -> Tensor:
    """Unpacks int32 [..., n] to uint8 [..., 8n]."""
    shifts = 4 * torch.tensor(_NIBBLE_OF, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2).to(torch.uint8)


def fuse(parts: Sequence[Matrix]) -> Matrix:
    """Fuses matrices along their outputs, such as q, k and v into qkv."""
    if len(parts) == 1:
        return parts[0]
    packed = [part for part in parts if isinstance(part, Quantized)]
    if len(packed) == len(parts):
        return Quantized(
            concat([part.words for part in packed]),
            concat([part.zeros for part in packed]),
            concat([part.scales for part in packed]),
        )
    if packed:
        raise StartupError(
            "The model has both quantised and plain weights among a layer's q, k and v "
            "projections, or its gate and up projections. That is not supported."
        )
    return concat([part for part in parts if isinstance(part, Tensor)])


def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Like torch.cat, but avoids its meta kernel, which takes a second to import."""
    first = tensors[0]
    if first.is_meta:
        rows = sum(map(len, tensors))
        return torch.empty(rows, *first.shape[1:], dtype=first.dtype, device="meta")
    return torch.cat(list(tensors))


def _transpose_nibbles(words: Tensor) -> Tensor:
    """Transposes 8x8 nibbles in place: nibble j of words[i] swaps with nibble i of words[j]."""
    # Swap the off-diagonal 4x4 blocks, then the 2x2 blocks, and then single nibbles.
    for side, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = words.unflatten(0, (-1, 2, side)).unbind(1)
        difference = (upper >> 4 * side).bitwise_xor_(lower).bitwise_and_(mask)
        lower ^= difference
        upper ^= difference.bitwise_left_shift_(4 * side)
    return words
