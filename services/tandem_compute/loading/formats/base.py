"""The interface of a format, and what the 4-bit formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from tandem_compute.matrices import LARGEST_GROUP, Packed, Quantized
from tandem_core.errors import StartupError
from tandem_core.model.quantization import Scheme

Indices = Sequence[int]


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # None is any float of 16 bits or more.
    is_optional: bool = False


class Part(NamedTuple):
    """The rows and columns to read, of a weight of [outputs, inputs]."""

    layer: str
    outputs: int
    inputs: int
    rows: Indices
    columns: range

    def name_of(self, suffix: str) -> str:
        return f"{self.layer}.{suffix}"


@dataclass(frozen=True)
class Format(ABC):
    """A layer's tensors are named by their suffixes, such as "qweight"."""

    scheme: Scheme
    codes: ClassVar[str]  # The tensor that holds the quantised values.
    # Tensors that some tools write though the layer has no use for them, and then fill with zeros.
    placeholders: ClassVar[tuple[str, ...]] = ()

    @property
    def marker(self) -> str:
        """The tensor that shows that a layer may have this format."""
        return self.codes

    @property
    def split_multiple(self) -> int:
        """Tensor parallelism should split a layer's inputs only at multiples of this."""
        return math.gcd(self.scheme.inputs, LARGEST_GROUP)

    @abstractmethod
    def shape_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The weight's outputs and inputs, from the shape of its codes."""

    @abstractmethod
    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]: ...

    @abstractmethod
    def read(self, tensors: Mapping[str, Tensor], part: Part) -> Packed:
        """The tensors are memory-mapped, so it touches only what the part needs."""

    @abstractmethod
    def empty(self, part: Part) -> Packed:
        """Like `read`, but on the meta device. It raises if the part cannot be read."""

    def group_count(self, inputs: int) -> int:
        return math.ceil(inputs / (self.scheme.inputs or inputs))

    def stored_groups(self, part: Part, size: int) -> Tensor:
        """The stored group that covers each run of `size` columns."""
        starts = torch.arange(part.columns.start, part.columns.stop, size)
        return starts // (self.scheme.inputs or part.inputs)


class FourBitFormat(Format):
    def group_size(self, part: Part) -> int:
        """The kernels take only whole groups, so a large or partial group is cut into smaller."""
        size = math.gcd(self.split_multiple, part.columns.start, part.columns.stop)
        if size % 8:
            raise StartupError(
                f"The model's {part.layer} has {len(part.columns)} inputs here, and 4-bit weights "
                "need a multiple of 8."
            )
        return size

    def empty(self, part: Part) -> Quantized:
        rows, columns = len(part.rows), len(part.columns)
        groups = rows, columns // self.group_size(part)
        return Quantized(
            torch.empty(rows, columns // 8, dtype=torch.int32, device="meta"),
            torch.empty(groups, dtype=torch.uint8, device="meta"),
            torch.empty(groups, dtype=torch.float16, device="meta"),
        )


def index(rows: Indices, origin: int = 0) -> slice | Tensor:
    if isinstance(rows, range):
        return slice(rows.start - origin, rows.stop - origin)
    return torch.tensor(rows) - origin


def nibbles(words: Tensor) -> Tensor:
    """Unpacks int32 [..., n] to uint8 [..., 8n], from the lowest nibble up."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    return (words[..., None] >> shifts & 15).flatten(-2).to(torch.uint8)


def in_nibble_order(words: Tensor) -> Tensor:
    """Copies words whose codes run from the lowest nibble up, and puts them in NIBBLE_ORDER."""
    words = words.clone(memory_format=torch.contiguous_format)
    # Swap the middle nibbles of each half, and then the middle bytes.
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
        difference = (words >> shift).bitwise_xor_(words).bitwise_and_(mask)
        words ^= difference
        words ^= difference.bitwise_left_shift_(shift)
    return words
