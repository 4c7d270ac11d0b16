"""Lays out an image, or each pair of a video's frames, as a token grid with M-RoPE positions."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Family, MediaLayout, ResolutionCandidate, Unit
from tandem_encoder.families.common.processor import (
    CLIP,
    image_settings,
    video_settings,
    warn_of_defaults,
)
from tandem_encoder.families.dynamic_resolution.smart_resize import PixelBounds, candidate_sizes
from tandem_encoder.media.preprocessing import PixelSpec
from tandem_encoder.media.types import Frame, MediaProbe, Size

Pair = tuple[Frame, ...]  # Has temporal_patch_size frames, which is usually two.


@dataclass(frozen=True, slots=True)
class Grid:
    """The grid of cells at one resolution."""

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
        """A clip's units count positions from the same start, so only the last has an advance."""
        positions = np.indices((1, *self.shape)).reshape(3, -1).T + np.array([time, 0, 0])
        advance = max(time + 1, *self.shape) if is_last else 0
        spec = PixelSpec(frames, (self.size,), self.resample)
        return Unit(spec, self.rows, tuple(positions.ravel().tolist()), advance)


class DynamicResolutionFamily(Family):
    around_image: tuple[str, str]  # The text before and after an image's tokens.
    image_marker: str  # What the chat template writes for an image.
    video_marker: str
    # The settings to use when a checkpoint leaves them out.
    default_patch_size = 14
    default_normalisation = CLIP
    default_image_bounds: PixelBounds
    default_video_bounds: PixelBounds

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = self.vision_config = checkpoint.config["vision_config"]
        self.width = checkpoint.text_config["hidden_size"]
        self._checkpoint = checkpoint
        self.patch = vision.get("patch_size", self.default_patch_size)
        self.cell = self.patch * vision.get("spatial_merge_size", 2)
        self._depth: int = vision.get("temporal_patch_size", 2)
        images, videos = image_settings(checkpoint), video_settings(checkpoint)
        self.normalisation = self.default_normalisation.overridden_by(images)
        self._resample = Image.Resampling(images.get("resample", Image.Resampling.BICUBIC))
        self._bounds = {
            "image": self.default_image_bounds.overridden_by(images),
            "video": self.default_video_bounds.overridden_by(videos),
        }
        if not images:
            bounds, colours = self._bounds["image"], self.normalisation
            warn_of_defaults(
                f"images of {bounds.min_pixels:,} to {bounds.max_pixels:,} pixels, with mean "
                f"{colours.mean} and std {colours.std}"
            )
        self.placeholder = self._token_id("image_token_id")

    def resolution_candidates(
        self, probe: MediaProbe, options: MediaOptions
    ) -> list[ResolutionCandidate]:
        pairs = math.ceil(len(probe.frames) / self._depth)
        bounds = self._bounds[probe.kind]
        sizes = candidate_sizes(probe, pairs * self._depth, self.cell, bounds, options)
        grids = (Grid(size, self.cell, self._resample) for size in sizes)
        build = partial(self._build_layout, probe, options)
        return [ResolutionCandidate(pairs * grid.rows, partial(build, grid)) for grid in grids]

    @abstractmethod
    def _video(
        self, pairs: list[Pair], grid: Grid, probe: MediaProbe, options: MediaOptions
    ) -> Iterator[str | Unit]:
        """The video's marker text and units, in prompt order."""

    def _token_id(self, name: str) -> int:
        config = self._checkpoint.config
        return int(config[name] if name in config else self._checkpoint.text_config[name])

    def _build_layout(self, probe: MediaProbe, options: MediaOptions, grid: Grid) -> MediaLayout:
        if probe.kind == "image":
            opening, closing = self.around_image
            slot = TemplateSlot(part_type="image", marker=self.image_marker)
            return MediaLayout((opening, grid.unit(probe.frames), closing), (grid.size,), slot)
        depth = self._depth
        padding = -len(probe.frames) % depth  # The last frame is repeated to fill its pair.
        frames = probe.frames + (probe.frames[-1],) * padding
        pairs = [frames[first : first + depth] for first in range(0, len(frames), depth)]
        slot = TemplateSlot(part_type="video", marker=self.video_marker)
        return MediaLayout(tuple(self._video(pairs, grid, probe, options)), (grid.size,), slot)
