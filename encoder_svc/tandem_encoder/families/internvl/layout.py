"""How InternVL cuts images into tiles and spells images and videos in a prompt."""

import math
from functools import partial
from typing import TYPE_CHECKING, Self

from PIL import Image

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions
from tandem_encoder.families.common.base import (
    Arrangement,
    Devices,
    ResolutionCandidate,
    Tower,
    Unit,
)
from tandem_encoder.families.common.processor import (
    IMAGENET,
    Normalisation,
    image_settings,
    unmet_bounds,
)
from tandem_encoder.families.internvl.settings import Settings
from tandem_encoder.media.preprocessing import View
from tandem_encoder.media.types import Frame, MediaProbe, Size

if TYPE_CHECKING:
    from tandem_compute.loading.weights import Weights
    from tandem_compute.ops import Ops

_MOST_TILES = 128  # The most that the authors use.

Grid = tuple[int, int]  # Columns, rows.


class InternVL:
    planes = 1

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.width = settings.width
        self._settings = settings
        self._normalisation = Normalisation.of(image_settings(checkpoint), IMAGENET)

    @classmethod
    def original(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint, Settings.of_original(checkpoint))

    @classmethod
    def converted(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint, Settings.of_converted(checkpoint))

    def placeholder_token_id(self, probe: MediaProbe) -> int:
        return self._settings.placeholder

    def load_tower(self, weights: "Weights", ops: "Ops", devices: Devices = ()) -> Tower:
        from tandem_encoder.families.internvl.tower import InternVLTower

        return InternVLTower(self._settings, self._normalisation, weights, ops, devices)

    def ladder(self, probe: MediaProbe, options: MediaOptions) -> list[ResolutionCandidate]:
        settings = self._settings
        floor, least, most = self._tile_bounds(probe, options)
        if probe.kind == "video":
            return [
                ResolutionCandidate(len(probe.frames) * settings.rows, partial(self._video, probe))
            ]
        rungs = []
        while most >= floor:
            grid = _nearest_grid(probe, settings.tile, least if least <= most else floor, most)
            tiles = math.prod(grid)
            units = tiles + (tiles > 1 and settings.has_thumbnail)
            rungs.append(
                ResolutionCandidate(
                    units * settings.rows, partial(self._image, probe.frames[0], grid)
                )
            )
            most = tiles - 1
        return rungs

    def _tile_bounds(self, probe: MediaProbe, options: MediaOptions) -> tuple[int, int, int]:
        """The fewest tiles that the options allow, then the range that the first grid is from."""
        settings, area = self._settings, self._settings.tile**2
        floor = max(1, options.min_dynamic_patch, -(-options.min_pixels // area))
        # A minimum past the checkpoint's maximum needs some room, or the grid could be a strip.
        usual = settings.most_tiles if floor <= settings.most_tiles else min(2 * floor, _MOST_TILES)
        most = options.max_dynamic_patch or usual
        if options.max_pixels:
            most = min(most, options.max_pixels // area)
        is_whole = probe.kind == "video" or options.detail == DETAIL_LOW
        if is_whole:
            most = min(most, 1)
        if most > max(_MOST_TILES, settings.most_tiles):
            raise InvalidRequest(
                f"max_dynamic_patch must be at most {_MOST_TILES} for this model, not {most}.",
                param="max_dynamic_patch",
            )
        if most < floor:
            raise unmet_bounds(
                options,
                f"{'1 tile' if is_whole else f'1 to {_MOST_TILES} tiles'} of "
                f"{settings.tile}x{settings.tile} ({area} pixels each)",
            )
        has_own_floor = options.min_dynamic_patch or options.min_pixels
        return floor, floor if has_own_floor else settings.least_tiles, most

    def _image(self, frame: Frame, grid: Grid) -> Arrangement:
        side = self._settings.tile
        size = grid[0] * side, grid[1] * side
        units = [self._unit(frame, (side, side))]
        if grid != (1, 1):
            tiles = [
                self._unit(frame, size, (left, top, left + side, top + side))
                for top in range(0, size[1], side)
                for left in range(0, size[0], side)
            ]
            units = tiles + units * self._settings.has_thumbnail
        return self._placed("image", ["<img>", *units, "</img>"], size)

    def _video(self, probe: MediaProbe) -> Arrangement:
        size = self._settings.tile, self._settings.tile
        segments: list[str | Unit] = []
        for number, frame in enumerate(probe.frames, start=1):
            segments += [f"Frame{number}: <img>", self._unit(frame, size), "</img>", "\n"]
        return self._placed("video", segments[:-1], size)

    def _unit(
        self, frame: Frame, size: Size, crop: tuple[int, int, int, int] | None = None
    ) -> Unit:
        return Unit(View((frame,), (size,), Image.Resampling.BICUBIC, crop), self._settings.rows)

    def _placed(self, kind: str, segments: list[str | Unit], size: Size) -> Arrangement:
        """A template that is told of an item ends its line. Otherwise that is done here."""
        if marker := self._settings.markers.get(kind):
            slot = TemplateSlot(part_type=kind, marker=marker)
            return Arrangement(tuple(segments), (size,), slot)
        return Arrangement((*segments, "\n"), (size,))


def _nearest_grid(probe: MediaProbe, tile: int, least: int, most: int) -> Grid:
    """By aspect. A tie goes to the larger grid if the picture has over half of its pixels."""
    grids = [
        (columns, rows)
        for columns in range(1, most + 1)
        for rows in range(-(-least // columns), most // columns + 1)
    ]
    aspect, area = probe.width / probe.height, probe.width * probe.height
    best, best_miss = (1, 1), math.inf
    for columns, rows in sorted(grids, key=math.prod):
        miss = abs(aspect - columns / rows)
        if miss < best_miss or (miss == best_miss and 2 * area > columns * rows * tile**2):
            best, best_miss = (columns, rows), miss
    return best
