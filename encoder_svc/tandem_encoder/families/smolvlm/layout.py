"""How SmolVLM2 cuts images into tiles, and writes images and videos in a prompt."""

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from num2words import num2words
from PIL import Image

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.layout_pb2 import TemplateSlot
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions
from tandem_encoder.families.common.base import Family, MediaLayout, ResolutionCandidate, Unit
from tandem_encoder.families.common.processor import SIGLIP, image_settings, no_size_fits_error
from tandem_encoder.media.preprocessing import PixelSpec
from tandem_encoder.media.types import Frame, MediaProbe, Size

_FAKE_IMAGE_TOKEN = "<fake_token_around_image>"
_MAX_TILES_A_SIDE = 6  # The vocabulary ends at <row_6_col_6>.
# The template writes "User:" before an image, but "User: " before text or a video.
_IMAGE_SLOT = TemplateSlot(part_type="image", marker="<image>")


@dataclass(frozen=True, slots=True)
class _Grid:
    """An image's tiles. The model also gets the global image: the whole picture as one tile."""

    sizes: tuple[Size, ...]
    columns: int
    rows: int

    @property
    def tiles(self) -> int:
        return self.columns * self.rows

    @property
    def units(self) -> int:
        return self.tiles + 1 if self.tiles > 1 else 1


class SmolVLM(Family):
    tower_class = "smolvlm.tower:SmolVLMTower"

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = self.config = checkpoint.config
        processor = image_settings(checkpoint, required=True)
        self.normalisation = SIGLIP.overridden_by(processor)
        self.width = config["text_config"]["hidden_size"]
        self.placeholder = config["image_token_id"]
        self._tile: int = processor["max_image_size"]["longest_edge"]
        self._edge: int = processor["size"]["longest_edge"]
        self._splits: bool = processor.get("do_image_splitting", True)
        self._resample = Image.Resampling(processor.get("resample", Image.Resampling.LANCZOS))
        self.patch = self.cell = config["vision_config"]["patch_size"]
        self._rows: int = (self._tile // self.patch // config["scale_factor"]) ** 2

    def resolution_candidates(
        self, probe: MediaProbe, options: MediaOptions
    ) -> list[ResolutionCandidate]:
        longest = _MAX_TILES_A_SIDE * self._tile
        if options.shortest_edge or options.longest_edge > longest:
            raise InvalidRequest(
                f"This model's size has only longest_edge, which is a length of at most {longest}. "
                "For areas, use min_pixels and max_pixels.",
                param="shortest_edge" if options.shortest_edge else "longest_edge",
            )
        own_edge = options.longest_edge or self._edge
        whole = _Grid((_long_side_to(own_edge, probe), (self._tile, self._tile)), 1, 1)
        if probe.kind == "video":
            self._allowed([whole], options)  # Raises if the options forbid a single tile.
            rows = len(probe.frames) * self._rows
            return [ResolutionCandidate(rows, partial(self._video, probe, whole))]

        default = self._grid(probe, own_edge) if self._splits else whole
        edges = range(2 * self._tile, longest + 1, self._tile)
        others = [self._grid(probe, edge) for edge in edges]
        # Keep one grid for each number of tiles. The default comes last, so it is always kept.
        by_tiles = {grid.tiles: grid for grid in (whole, *others, default)}
        grids = [by_tiles[tiles] for tiles in sorted(by_tiles)]
        allowed = self._allowed(grids[:1] if options.detail == DETAIL_LOW else grids, options)
        # Use more tiles than the default only if a minimum in the options requires it.
        usable = [grid for grid in allowed if grid.tiles <= default.tiles] or allowed[:1]
        return [
            ResolutionCandidate(grid.units * self._rows, partial(self._image, probe, grid))
            for grid in reversed(usable)
        ]

    def _grid(self, probe: MediaProbe, edge: int) -> _Grid:
        scaled = _long_side_to(edge, probe)
        long_tiles = math.ceil(max(scaled) / self._tile)
        short_side = int(long_tiles * self._tile / (max(scaled) / min(scaled)))
        short_tiles = max(1, math.ceil(short_side / self._tile))
        is_wide = scaled[0] >= scaled[1]
        columns, rows = (long_tiles, short_tiles) if is_wide else (short_tiles, long_tiles)
        return _Grid((scaled, (columns * self._tile, rows * self._tile)), columns, rows)

    def _allowed(self, grids: list[_Grid], options: MediaOptions) -> list[_Grid]:
        area = self._tile**2
        allowed = [
            grid
            for grid in grids
            if options.min_dynamic_patch <= grid.tiles <= (options.max_dynamic_patch or grid.tiles)
            and options.min_pixels <= grid.tiles * area <= (options.max_pixels or grid.tiles * area)
        ]
        if not allowed:
            raise no_size_fits_error(
                options,
                f"{' or '.join(str(grid.tiles) for grid in grids)} tile(s) of "
                f"{self._tile}x{self._tile} ({area} pixels each)",
            )
        return allowed

    def _image(self, probe: MediaProbe, grid: _Grid) -> MediaLayout:
        frame = probe.frames[0]
        if grid.tiles == 1:
            return MediaLayout(self._global_image(frame, grid.sizes), grid.sizes, _IMAGE_SLOT)
        side = self._tile
        segments: list[str | Unit] = []
        for row in range(grid.rows):
            for column in range(grid.columns):
                box = column * side, row * side, (column + 1) * side, (row + 1) * side
                tile = Unit(PixelSpec((frame,), grid.sizes, self._resample, box), self._rows)
                segments += [f"{_FAKE_IMAGE_TOKEN}<row_{row + 1}_col_{column + 1}>", tile]
            segments.append("\n")
        segments += ["\n", *self._global_image(frame, (*grid.sizes, (side, side)))]
        return MediaLayout(tuple(segments), grid.sizes, _IMAGE_SLOT)

    def _video(self, probe: MediaProbe, grid: _Grid) -> MediaLayout:
        duration = timedelta(seconds=int(probe.duration_s or 0))
        segments: list[str | Unit] = [
            f"You are provided the following series of {num2words(len(probe.frames))} frames "
            f"from a {duration} [H:MM:SS] video.\n"
        ]
        for frame in probe.frames:
            minutes, seconds = divmod(int(frame.time_s), 60)
            segments.append(f"\nFrame from {minutes:02}:{seconds:02}:")
            segments += self._global_image(frame, grid.sizes)
        return MediaLayout((*segments, "\n\n"), grid.sizes)

    def _global_image(self, frame: Frame, sizes: tuple[Size, ...]) -> tuple[str | Unit, ...]:
        unit = Unit(PixelSpec((frame,), sizes, self._resample), self._rows)
        return f"{_FAKE_IMAGE_TOKEN}<global-img>", unit, _FAKE_IMAGE_TOKEN


def _long_side_to(edge: int, probe: MediaProbe) -> Size:
    """Truncates the short side, then makes it even, with the processor's own float arithmetic."""
    aspect = probe.width / probe.height
    short = int(edge / aspect if aspect >= 1 else edge * aspect)
    short = max(1, short + short % 2)
    return (edge, short) if aspect >= 1 else (short, edge)
