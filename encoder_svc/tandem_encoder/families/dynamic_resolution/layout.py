"""Lays out a whole image, or a video's frames in pairs, as grids of rows with 3-D positions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from PIL import Image

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Arrangement, ResolutionCandidate, Unit
from tandem_encoder.families.common.processor import Normalisation, image_settings, video_settings
from tandem_encoder.families.dynamic_resolution.smart_resize import Bounds, sizes_of
from tandem_encoder.media.preprocessing import View
from tandem_encoder.media.types import Frame, MediaProbe, Size

Pair = tuple[Frame, ...]


@dataclass(frozen=True, slots=True)
class Published:
    """A family's own text, and its settings for a checkpoint that leaves them out."""

    patch_size: int
    normalisation: Normalisation
    image_bounds: Bounds
    video_bounds: Bounds
    around_image: tuple[str, str]
    image_marker: str
    video_marker: str


@dataclass(frozen=True, slots=True)
class Grid:
    """Makes the units of one size."""

    size: Size
    cell: int
    resample: Image.Resampling

    @property
    def shape(self) -> tuple[int, int]:
        return self.size[1] // self.cell, self.size[0] // self.cell

    @property
    def rows(self) -> int:
        return self.shape[0] * self.shape[1]

    def unit(self, frames: Pair, time: int = 0, *, is_last: bool = True) -> Unit:
        """A run's units share their origin, and what follows starts past their largest position."""
        positions = np.indices((1, *self.shape)).reshape(3, -1).T + np.array([time, 0, 0])
        advance = max(time + 1, *self.shape) if is_last else 0
        view = View(frames, (self.size,), self.resample)
        return Unit(view, self.rows, tuple(positions.ravel().tolist()), advance)


class PairedFamily(ABC):
    published: ClassVar[Published]
    planes = 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        usual, vision = self.published, checkpoint.config["vision_config"]
        self.width: int = checkpoint.text_config["hidden_size"]
        self._checkpoint, self._vision = checkpoint, vision
        self._cell = vision.get("patch_size", usual.patch_size) * vision.get(
            "spatial_merge_size", 2
        )
        self._depth: int = vision.get("temporal_patch_size", 2)
        images, videos = image_settings(checkpoint), video_settings(checkpoint)
        self._normalisation = Normalisation.of(images, usual.normalisation)
        self._resample = Image.Resampling(images.get("resample", Image.Resampling.BICUBIC))
        self._bounds = {
            "image": usual.image_bounds.overridden_by(images),
            "video": usual.video_bounds.overridden_by(videos),
        }

    def ladder(self, probe: MediaProbe, options: MediaOptions) -> list[ResolutionCandidate]:
        pairs = -(-len(probe.frames) // self._depth)
        bounds = self._bounds[probe.kind]
        sizes = sizes_of(probe, pairs * self._depth, self._cell, bounds, options)
        grids = (Grid(size, self._cell, self._resample) for size in sizes)
        return [
            ResolutionCandidate(pairs * g.rows, partial(self._arrange, probe, options, g))
            for g in grids
        ]

    @abstractmethod
    def _video(
        self, pairs: list[Pair], grid: Grid, probe: MediaProbe, options: MediaOptions
    ) -> Iterator[str | Unit]: ...

    def _token_id(self, name: str) -> int:
        config = self._checkpoint.config
        return int(config[name] if name in config else self._checkpoint.text_config[name])

    def _arrange(self, probe: MediaProbe, options: MediaOptions, grid: Grid) -> Arrangement:
        usual = self.published
        if probe.kind == "image":
            opening, closing = usual.around_image
            slot = TemplateSlot(part_type="image", marker=usual.image_marker)
            return Arrangement((opening, grid.unit(probe.frames), closing), (grid.size,), slot)
        frames = probe.frames + probe.frames[-1:] * (-len(probe.frames) % self._depth)
        pairs = [
            frames[first : first + self._depth] for first in range(0, len(frames), self._depth)
        ]
        slot = TemplateSlot(part_type="video", marker=usual.video_marker)
        return Arrangement(tuple(self._video(pairs, grid, probe, options)), (grid.size,), slot)
