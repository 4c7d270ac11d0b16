"""A linear layer's weight in memory: a plain tensor, 4-bit codes, or 8-bit floats.

The first dim is the outputs, as in nn.Linear. So a layer can be sliced or fused while it is packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# An int32 holds eight codes, as in AWQ. Nibble i, from the lowest, holds code NIBBLE_ORDER[i].
NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
NIBBLE_OF = [NIBBLE_ORDER.index(value) for value in range(8)]
# The numbers of inputs that can share a scale in all kernels are the powers of two in this range.
SMALLEST_GROUP, LARGEST_GROUP = 32, 128
# Kernels shift an FP8 code into a float16, whose exponent bias makes it this many times too small.
FLOAT8_FACTOR = 256


@dataclass(frozen=True, slots=True)
class Quantized:
    """A 4-bit weight: (code - zero) * scale, with one zero and scale for each group of inputs."""

    words: Tensor  # int32 [outputs, inputs / 8]
    zeros: Tensor  # uint8 [outputs, groups]
    scales: Tensor  # Floats of [outputs, groups]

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

    def scales_and_zeros(self) -> Tensor:
        """The bits of each scale as a float32, with the zero point in the lowest four.

        A 16-bit scale leaves those bits free. A float32 scale keeps 20 of its 24 bits.
        """
        return self.scales.float().view(torch.int32) & -16 | self.zeros

    def dequantized(self) -> Tensor:
        codes = unpack(self.words).unflatten(1, (-1, self.group_size)).float()
        weight: Tensor = codes.sub_(self.zeros[..., None]).mul_(self.scales[..., None])
        return weight.flatten(1)


@dataclass(frozen=True, slots=True)
class Float8:
    """An FP8 weight: code * scale, with one scale for each group of inputs."""

    codes: Tensor  # uint8 [outputs, inputs]. They are the bits of e4m3 floats.
    scales: Tensor  # float32 [outputs, groups]
    group_size: int  # The last group may be shorter.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __getitem__(self, outputs: slice | Tensor) -> Self:
        return type(self)(self.codes[outputs], self.scales[outputs], self.group_size)

    def to(self, device: torch.device) -> Self:
        return type(self)(self.codes.to(device), self.scales.to(device), self.group_size)

    def dequantized(self) -> Tensor:
        scales = self.scales.repeat_interleave(self.group_size, 1)[:, : self.shape[1]]
        return self.codes.view(torch.float8_e4m3fn).float().mul_(scales)

    def float(self) -> Tensor:
        return self.dequantized()


Packed = Quantized | Float8
Matrix = Tensor | Packed  # [outputs, inputs]


def unpack(words: Tensor) -> Tensor:
    """Unpacks int32 [..., n] to uint8 [..., 8n]."""
    shifts = 4 * torch.tensor(NIBBLE_OF, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2).to(torch.uint8)


def dense(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    if matrix.scales.is_meta:
        return torch.empty(matrix.shape, dtype=dtype, device="meta")
    return matrix.dequantized().to(dtype)


def fuse(parts: Sequence[Matrix]) -> Matrix:
    """Fuses matrices along their outputs, such as q, k and v into qkv.

    A kernel takes one kind of weight, so parts of different kinds are unpacked.
    """
    if len(parts) == 1:
        return parts[0]
    four_bits = [part for part in parts if isinstance(part, Quantized)]
    if len(four_bits) == len(parts):
        groups = max(part.scales.shape[1] for part in four_bits)
        return Quantized(
            concat([part.words for part in four_bits]),
            concat([_repeated(part.zeros, groups) for part in four_bits]),
            concat([_repeated(part.scales, groups) for part in four_bits]),
        )
    eight_bits = [part for part in parts if isinstance(part, Float8)]
    if len(eight_bits) == len(parts):
        finest = min(eight_bits, key=lambda part: part.group_size)
        return Float8(
            concat([part.codes for part in eight_bits]),
            concat([_repeated(part.scales, finest.scales.shape[1]) for part in eight_bits]),
            finest.group_size,
        )
    # Without a plain part the model's dtype is not known here. Every backend takes float32.
    dtype = next((part.dtype for part in parts if isinstance(part, Tensor)), torch.float32)
    return concat([part if isinstance(part, Tensor) else dense(part, dtype) for part in parts])


def concat(tensors: Sequence[Tensor]) -> Tensor:
    """Like torch.cat, but avoids its meta kernel, which takes a second to import."""
    first = tensors[0]
    if first.is_meta:
        rows = sum(map(len, tensors))
        return torch.empty(rows, *first.shape[1:], dtype=first.dtype, device="meta")
    return torch.cat(list(tensors))


def _repeated(by_group: Tensor, groups: int) -> Tensor:
    """Cuts each group into smaller ones, so that a row has `groups` of them."""
    if by_group.shape[1] == groups:
        return by_group
    return by_group.repeat_interleave(groups // by_group.shape[1], 1)
