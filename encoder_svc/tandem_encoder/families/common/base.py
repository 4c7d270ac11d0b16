"""What the encoder needs of a model family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.media.preprocessing import View
from tandem_encoder.media.types import MediaProbe, Size

if TYPE_CHECKING:
    from torch import Tensor, device

    from tandem_compute.loading.weights import Weights
    from tandem_compute.ops import Ops

# From [units, frames, height, width, RGB] in 8 bits to [units, rows, planes, width].
Tower = Callable[["Tensor"], "Tensor"]
Devices = Sequence["device"]


@dataclass(frozen=True, slots=True)
class Unit:
    """What the tower encodes on its own: a tile, a frame or a frame pair."""

    view: View
    rows: int
    # As in the contract's Span. By default, rows are placed as text is.
    positions: tuple[int, ...] = ()
    advance: int | None = None


@dataclass(frozen=True, slots=True)
class Arrangement:
    """A media item at one resolution: the family's own text, and units, in prompt order."""

    segments: tuple[str | Unit, ...]
    sizes: tuple[Size, ...]  # How a whole picture is resized, before any cutting into tiles.
    slot: TemplateSlot | None = None

    @property
    def units(self) -> list[Unit]:
        return [segment for segment in self.segments if isinstance(segment, Unit)]

    @property
    def rows(self) -> int:
        return sum(unit.rows for unit in self.units)


@dataclass(frozen=True, slots=True)
class ResolutionCandidate:
    """One resolution and its cost. A long video has many, and only the chosen one is arranged."""

    rows: int
    arrange: Callable[[], Arrangement]


class Family(Protocol):
    planes: int
    width: int

    def placeholder_token_id(self, probe: MediaProbe) -> int: ...

    def ladder(self, probe: MediaProbe, options: MediaOptions) -> list[ResolutionCandidate]:
        """The resolution that the options ask for, then ever cheaper ones that they allow."""

    def load_tower(self, weights: "Weights", ops: "Ops", devices: Devices = ()) -> Tower:
        """Its layers are spread over `devices`, and its input is on the first: by default, ops'."""
