"""The base class of a model family, and the layouts that a family builds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.families.common.processor import Normalisation
from tandem_encoder.media.preprocessing import PixelSpec
from tandem_encoder.media.types import MediaProbe, Size

if TYPE_CHECKING:
    from torch import Tensor, device

    from tandem_compute.loading.weights import Weights
    from tandem_compute.ops import Ops

Devices = Sequence["device"]


class Tower(Protocol):
    """Returns each unit's [rows, planes, width].

    A row is the embedding of one media token. Planes after the first are DeepStack features.
    """

    def __call__(self, units: Sequence["Tensor"], /) -> Sequence["Tensor"]:
        """Takes each unit's uint8 [frames, height, width, RGB]."""

    def run_chain(self, cells: "Tensor", chain: Chain) -> Iterable["Tensor"]:
        """Takes the cells that run as one unit, which is one cell wide."""


@dataclass(frozen=True, slots=True)
class Unit:
    """What the tower encodes independently: a tile, an image, a frame or a frame pair."""

    pixel_spec: PixelSpec
    rows: int
    # M-RoPE positions, as in Span in layout.proto. By default, rows are numbered like text tokens.
    positions: tuple[int, ...] = ()
    advance: int | None = None
    chain: Chain | None = None  # With reuse_still. The pixel spec is one of the chain's.


@dataclass(frozen=True, slots=True)
class MediaLayout:
    """A media item at one resolution: the family's marker text and the units, in prompt order."""

    segments: tuple[str | Unit, ...]
    sizes: tuple[Size, ...]  # The resize steps for a whole picture, before it is tiled.
    slot: TemplateSlot | None = None
    computed_share: float | None = None  # With reuse_still: the share of the cells that run.

    @property
    def units(self) -> list[Unit]:
        return [segment for segment in self.segments if isinstance(segment, Unit)]

    @property
    def rows(self) -> int:
        return sum(unit.rows for unit in self.units)


@dataclass(frozen=True, slots=True)
class ResolutionCandidate:
    """A possible resolution for an item. A long video has many, so the layout is built lazily."""

    rows: int
    build_layout: Callable[[], MediaLayout]


class Family(ABC):
    # "module:class", under `families`. The module imports torch, so only `load_tower` imports it.
    tower_class: str
    normalisation: Normalisation
    placeholder: int  # The token id that stands for one media token in a prompt.
    width: int
    planes = 1
    patch: int  # The side of a patch, in pixels.
    cell: int  # The side of the smallest square that a chain can run or leave out.

    @abstractmethod
    def resolution_candidates(
        self, probe: MediaProbe, options: MediaOptions
    ) -> list[ResolutionCandidate]:
        """The resolution that the options ask for, then each lower one that they allow."""

    def placeholder_token_id(self, probe: MediaProbe) -> int:
        return self.placeholder

    def load_tower(self, weights: "Weights", ops: "Ops", devices: Devices = ()) -> Tower:
        """Spreads the layers over `devices`, or else uses `ops.device`. Input goes to the first."""
        build: Callable[..., Tower] = resolve_name(f"tandem_encoder.families.{self.tower_class}")
        return build(self, weights, ops, devices)
