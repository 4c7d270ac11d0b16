"""Resizes a picture to whole cells and keeps its aspect ratio, like transformers' smart_resize."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge
from tandem_core.model.checkpoint import Json
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions
from tandem_encoder.families.common.processor import no_size_fits_error
from tandem_encoder.media.types import MediaProbe, Size

_MAX_ASPECT = 200
_LOW_DETAIL_CELLS = 256  # The same number of tokens as one InternVL tile.


@dataclass(frozen=True, slots=True)
class PixelBounds:
    """Bounds on the number of pixels after resizing."""

    min_pixels: int
    max_pixels: int
    is_for_clip: bool = False  # True if they bound all frames together, and not each frame.

    def overridden_by(self, settings: Json) -> Self:
        size = settings.get("size") or {}

        # Despite their names, shortest_edge and longest_edge are areas in these processors.
        def area(name: str, alias: str, default: int) -> int:
            return int(settings.get(name) or size.get(alias) or size.get(name) or default)

        min_pixels = area("min_pixels", "shortest_edge", self.min_pixels)
        max_pixels = area("max_pixels", "longest_edge", self.max_pixels)
        return replace(self, min_pixels=min_pixels, max_pixels=max_pixels)


def candidate_sizes(
    probe: MediaProbe, frames: int, cell: int, bounds: PixelBounds, options: MediaOptions
) -> list[Size]:
    """The size that the options ask for, then each smaller one. `frames` includes padding."""
    _check(probe, options)
    bounds = _with_edges(bounds, options)
    ceiling = options.max_pixels or math.inf
    if options.detail == DETAIL_LOW:
        ceiling = min(ceiling, _LOW_DETAIL_CELLS * cell**2)
    if ceiling < max(cell**2, options.min_pixels):
        raise no_size_fits_error(
            options,
            f"squares of {cell}x{cell} ({cell**2} pixels each), "
            f"at most {_LOW_DETAIL_CELLS} of them in low detail",
        )

    # A request's options always bound each frame, and they override the checkpoint's bounds.
    frames = frames if bounds.is_for_clip else 1
    max_area = min(ceiling * frames, math.inf if options.max_pixels else bounds.max_pixels)
    min_area = options.min_pixels * frames or min(bounds.min_pixels, max_area)
    original = probe.width, probe.height
    if bounds.is_for_clip and min(original) < cell:
        scale = cell / min(original)
        original = int(original[0] * scale), int(original[1] * scale)
    size = _smart_resize(original, frames, cell, min_area, max_area)
    if math.prod(size) < options.min_pixels and ceiling == math.inf:
        size = _enlarged(original, frames, cell, min_area)
    name = "min_pixels" if options.min_pixels else "shortest_edge"
    if (least := getattr(options, name)) and math.prod(size) > probe.limits.max_pixels:
        raise MediaTooLarge(
            f"With {name}={least} the picture would be {size[0]}x{size[1]}, over the limit of "
            f"{probe.limits.max_pixels:,} pixels. Lower it, or raise --max-media-pixels.",
            param=name,
        )

    # If no size in whole cells meets both bounds, the maximum wins.
    sizes = [each for each in _smaller_sizes(size, original, cell) if math.prod(each) <= ceiling]
    return [sizes[0]] + [each for each in sizes[1:] if math.prod(each) >= options.min_pixels]


def _with_edges(bounds: PixelBounds, options: MediaOptions) -> PixelBounds:
    least = options.shortest_edge or bounds.min_pixels
    most = options.longest_edge or bounds.max_pixels
    if least > most and (options.shortest_edge or options.longest_edge):
        raise InvalidRequest(
            f"shortest_edge ({least}) is over longest_edge ({most}). For this model, both are "
            "areas in pixels. Give both.",
            param="longest_edge",
        )
    return replace(bounds, min_pixels=least, max_pixels=most)


def _check(probe: MediaProbe, options: MediaOptions) -> None:
    for field, _ in options.ListFields():
        if field.name.endswith("_dynamic_patch"):
            raise InvalidRequest(
                f"{field.name} counts tiles, and this model sees a picture whole. "
                f"Use {field.name.replace('dynamic_patch', 'pixels')}.",
                param=field.name,
            )
    short, long = sorted((probe.width, probe.height))
    if long > _MAX_ASPECT * short:
        raise InvalidMedia(
            f"The picture is {probe.width}x{probe.height}, and this model takes none whose long "
            f"side is over {_MAX_ASPECT} times its short one. Crop it or pad it."
        )


def _smart_resize(size: Size, frames: int, cell: int, min_area: float, max_area: float) -> Size:
    """Keeps transformers' order of float operations. One bit of rounding can change the size."""
    width, height = (round(side / cell) * cell for side in size)
    if frames * width * height > max_area:
        beta = math.sqrt(frames * math.prod(size) / max_area)
        width, height = (max(1, math.floor(side / beta / cell)) * cell for side in size)
    elif frames * width * height < min_area:
        return _enlarged(size, frames, cell, min_area)
    return width, height


def _enlarged(size: Size, frames: int, cell: int, min_area: float) -> Size:
    beta = math.sqrt(min_area / (frames * math.prod(size)))
    width, height = (math.ceil(side * beta / cell) * cell for side in size)
    return width, height


def _smaller_sizes(size: Size, original: Size, cell: int) -> list[Size]:
    """`size`, then one cell less on the long side each time, down to a single cell."""
    is_wide, aspect = original[0] >= original[1], max(original) / min(original)
    sizes = [size]
    for long in range(max(size) // cell - 1, 0, -1):
        short = min(max(1, round(long / aspect)), min(size) // cell)
        sizes.append((long * cell, short * cell) if is_wide else (short * cell, long * cell))
    return sizes
