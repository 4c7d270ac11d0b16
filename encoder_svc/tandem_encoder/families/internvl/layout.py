"""How InternVL cuts images into tiles, and writes images and videos in a prompt."""

import math
from functools import partial

from PIL import Image

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions
from tandem_encoder.families.common.base import Family, MediaLayout, ResolutionCandidate, Unit
from tandem_encoder.families.common.processor import IMAGENET, image_settings, no_size_fits_error
from tandem_encoder.families.internvl.settings import InternVLSettings
from tandem_encoder.media.preprocessing import PixelSpec
from tandem_encoder.media.types import Frame, MediaProbe, Size

_MAX_TILES = 128  # The largest number that InternVL's authors use.

Grid = tuple[int, int]  # Columns, rows.


class InternVL(Family):
    tower_class = "internvl.tower:InternVLTower"

    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config["model_type"] == "internvl_chat":
            self.settings = InternVLSettings.from_original(checkpoint)
        else:
            self.settings = InternVLSettings.from_hf(checkpoint)
        self.width = checkpoint.text_config["hidden_size"]
        self.placeholder = self.settings.placeholder
        self.patch = self.cell = self.settings.patch
        self.normalisation = IMAGENET.overridden_by(image_settings(checkpoint))

    def resolution_candidates(
        self, probe: MediaProbe, options: MediaOptions
    ) -> list[ResolutionCandidate]:
        if options.shortest_edge or options.longest_edge:
            raise InvalidRequest(
                "This model's size has no shortest_edge or longest_edge. Use max_dynamic_patch.",
                param="shortest_edge" if options.shortest_edge else "longest_edge",
            )
        settings = self.settings
        floor, min_tiles, max_tiles = self._tile_bounds(probe, options)
        if probe.kind == "video":
            rows = len(probe.frames) * settings.rows
            return [ResolutionCandidate(rows, partial(self._video, probe))]
        candidates = []
        while max_tiles >= floor:
            if min_tiles > max_tiles:
                min_tiles = floor
            grid = _nearest_grid(probe, settings.tile, min_tiles, max_tiles)
            tiles = math.prod(grid)
            units = tiles + 1 if tiles > 1 and settings.has_thumbnail else tiles
            build_layout = partial(self._image, probe.frames[0], grid)
            candidates.append(ResolutionCandidate(units * settings.rows, build_layout))
            max_tiles = tiles - 1
        return candidates

    def _tile_bounds(self, probe: MediaProbe, options: MediaOptions) -> tuple[int, int, int]:
        """Returns the fewest tiles allowed, and the range of tiles for the first candidate."""
        settings, area = self.settings, self.settings.tile**2
        floor = max(1, options.min_dynamic_patch, math.ceil(options.min_pixels / area))
        default = settings.max_tiles
        if floor > default:
            # Allow more than the minimum. Exactly 13 tiles, for example, must be 1x13 or 13x1.
            default = min(2 * floor, _MAX_TILES)
        max_tiles = options.max_dynamic_patch or default
        if options.max_pixels:
            max_tiles = min(max_tiles, options.max_pixels // area)
        is_one_tile = probe.kind == "video" or options.detail == DETAIL_LOW
        if is_one_tile:
            max_tiles = min(max_tiles, 1)
        if max_tiles > max(_MAX_TILES, settings.max_tiles):
            raise InvalidRequest(
                f"max_dynamic_patch must be at most {_MAX_TILES} for this model, not {max_tiles}.",
                param="max_dynamic_patch",
            )
        if max_tiles < floor:
            counts = "1 tile" if is_one_tile else f"1 to {_MAX_TILES} tiles"
            tile = f"{settings.tile}x{settings.tile} ({area} pixels each)"
            raise no_size_fits_error(options, f"{counts} of {tile}")
        has_own_floor = options.min_dynamic_patch or options.min_pixels
        return floor, floor if has_own_floor else settings.min_tiles, max_tiles

    def _image(self, frame: Frame, grid: Grid) -> MediaLayout:
        side = self.settings.tile
        size = grid[0] * side, grid[1] * side
        units = [
            self._unit(frame, size, (left, top, left + side, top + side))
            for top in range(0, size[1], side)
            for left in range(0, size[0], side)
        ]
        thumbnail = self._unit(frame, (side, side))
        if grid == (1, 1):
            units = [thumbnail]
        elif self.settings.has_thumbnail:
            units.append(thumbnail)
        return self._layout("image", ["<img>", *units, "</img>"], size)

    def _video(self, probe: MediaProbe) -> MediaLayout:
        size = self.settings.tile, self.settings.tile
        segments: list[str | Unit] = []
        for number, frame in enumerate(probe.frames, start=1):
            segments += [f"Frame{number}: <img>", self._unit(frame, size), "</img>", "\n"]
        return self._layout("video", segments[:-1], size)

    def _unit(
        self, frame: Frame, size: Size, crop: tuple[int, int, int, int] | None = None
    ) -> Unit:
        spec = PixelSpec((frame,), (size,), Image.Resampling.BICUBIC, crop)
        return Unit(spec, self.settings.rows)

    def _layout(self, kind: str, segments: list[str | Unit], size: Size) -> MediaLayout:
        """A chat template that has a marker for the item adds the newline. If not, add it here."""
        if marker := self.settings.markers.get(kind):
            slot = TemplateSlot(part_type=kind, marker=marker)
            return MediaLayout(tuple(segments), (size,), slot)
        return MediaLayout((*segments, "\n"), (size,))


def _nearest_grid(probe: MediaProbe, tile: int, min_tiles: int, max_tiles: int) -> Grid:
    """The grid with the closest aspect ratio, as transformers' get_optimal_tiled_canvas picks it.

    In a tie, the larger grid wins if the picture has more than half of that grid's pixels.
    """
    grids = [
        (columns, rows)
        for columns in range(1, max_tiles + 1)
        for rows in range(math.ceil(min_tiles / columns), max_tiles // columns + 1)
    ]
    aspect, area = probe.width / probe.height, probe.width * probe.height
    best, best_error = (1, 1), math.inf
    for columns, rows in sorted(grids, key=math.prod):
        error = abs(aspect - columns / rows)
        if error < best_error or (error == best_error and 2 * area > columns * rows * tile**2):
            best, best_error = (columns, rows), error
    return best
