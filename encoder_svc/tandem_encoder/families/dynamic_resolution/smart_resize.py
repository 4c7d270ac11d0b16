"""Resizing a picture to whole cells, each of which becomes one row, with its aspect kept."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge
from tandem_core.model.checkpoint import Json
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions
from tandem_encoder.families.common.processor import unmet_bounds
from tandem_encoder.media.types import MediaProbe, Size

_MOST_ASPECT = 200
_LOW_DETAIL_CELLS = 256  # What one tile costs in InternVL.


@dataclass(frozen=True, slots=True)
class Bounds:
    """On the pixels after resizing."""

    least: int
    most: int
    is_for_clip: bool = False  # Whether they are of all frames together, or of each.

    def overridden_by(self, settings: Json) -> Self:
        size = settings.get("size") or {}

        def area(name: str, misnomer: str, default: int) -> int:
            return int(settings.get(name) or size.get(misnomer) or size.get(name) or default)

        least = area("min_pixels", "shortest_edge", self.least)
        return replace(self, least=least, most=area("max_pixels", "longest_edge", self.most))


def sizes_of(
    probe: MediaProbe, frames: int, cell: int, bounds: Bounds, options: MediaOptions
) -> list[Size]:
    """The size that the options ask for, then ever smaller ones. `frames` counts any repeats."""
    _check(probe, options)
    ceiling = options.max_pixels or math.inf
    if options.detail == DETAIL_LOW:
        ceiling = min(ceiling, _LOW_DETAIL_CELLS * cell**2)
    if ceiling < max(cell**2, options.min_pixels):
        raise unmet_bounds(
            options,
            f"squares of {cell}x{cell} ({cell**2} pixels each), "
            f"at most {_LOW_DETAIL_CELLS} of them in low detail",
        )

    # Options are for each frame in every family, and win over the checkpoint's bounds.
    frames = frames if bounds.is_for_clip else 1
    most = min(ceiling * frames, math.inf if options.max_pixels else bounds.most)
    least = options.min_pixels * frames or min(bounds.least, most)
    original = probe.width, probe.height
    if bounds.is_for_clip and min(original) < cell:
        scale = cell / min(original)
        original = int(original[0] * scale), int(original[1] * scale)
    size = _snapped(original, frames, cell, least, most)
    if math.prod(size) < options.min_pixels and ceiling == math.inf:
        size = _enlarged(original, frames, cell, least)
    if options.min_pixels and math.prod(size) > probe.limits.max_pixels:
        raise MediaTooLarge(
            f"With min_pixels={options.min_pixels} the picture would be {size[0]}x{size[1]}, over "
            f"the limit of {probe.limits.max_pixels:,} pixels. Lower it, or raise "
            "--max-media-pixels.",
            param="min_pixels",
        )

    # Where whole cells cannot meet both bounds, the upper one holds.
    first, *smaller = (s for s in _shrinking(size, original, cell) if math.prod(s) <= ceiling)
    return [first, *(size for size in smaller if math.prod(size) >= options.min_pixels)]


def _check(probe: MediaProbe, options: MediaOptions) -> None:
    for field, _ in options.ListFields():
        if field.name.endswith("_dynamic_patch"):
            raise InvalidRequest(
                f"{field.name} counts tiles, and this model sees a picture whole. "
                f"Use {field.name.replace('dynamic_patch', 'pixels')}.",
                param=field.name,
            )
    short, long = sorted((probe.width, probe.height))
    if long > _MOST_ASPECT * short:
        raise InvalidMedia(
            f"The picture is {probe.width}x{probe.height}, and this model takes none whose long "
            f"side is over {_MOST_ASPECT} times its short one. Crop it or pad it."
        )


def _snapped(size: Size, frames: int, cell: int, least: float, most: float) -> Size:
    """In the processors' own floating-point steps, since a last bit can cost a whole cell."""
    width, height = (round(side / cell) * cell for side in size)
    if frames * width * height > most:
        excess = math.sqrt(frames * math.prod(size) / most)
        width, height = (max(1, math.floor(side / excess / cell)) * cell for side in size)
    elif frames * width * height < least:
        return _enlarged(size, frames, cell, least)
    return width, height


def _enlarged(size: Size, frames: int, cell: int, least: float) -> Size:
    lack = math.sqrt(least / (frames * math.prod(size)))
    width, height = (math.ceil(side * lack / cell) * cell for side in size)
    return width, height


def _shrinking(size: Size, original: Size, cell: int) -> list[Size]:
    """`size`, then one cell less on the long side each time, down to a single cell."""
    is_wide, aspect = original[0] >= original[1], max(original) / min(original)
    sizes = [size]
    for long in range(max(size) // cell - 1, 0, -1):
        short = min(max(1, round(long / aspect)), min(size) // cell)
        sizes.append((long * cell, short * cell) if is_wide else (short * cell, long * cell))
    return sizes
