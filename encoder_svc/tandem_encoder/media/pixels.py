"""Turns a decoded picture into what a viewer would show: upright, opaque, 8-bit RGB."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from tandem_encoder.media.types import Colour, Size

Transpose = Image.Transpose | None

_LARGE_PIXELS = 1 << 24
_BAND_PIXELS = 1 << 20
_MAX_PIXELS_IN_A_BLOCK = 1 << 29  # Pillow's limit, at 4 bytes a pixel.
_SIDEWAYS = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)


def transposed_size(size: Size, transpose: Transpose) -> Size:
    return (size[1], size[0]) if transpose in _SIDEWAYS else size


def transposed(picture: Image.Image, transpose: Transpose) -> Image.Image:
    return picture if transpose is None else picture.transpose(transpose)


def letterbox(picture: Image.Image, size: Size, background: Colour) -> Image.Image:
    """Resizes a frame to `size`. Pads it with bars to keep its aspect ratio."""
    if picture.size == size:
        return picture
    scale = min(size[0] / picture.width, size[1] / picture.height)
    if min(picture.size) * scale < 1:  # Padding would round so thin a picture to zero pixels.
        return picture.resize(size)
    return ImageOps.pad(picture, size, color=background)


@contextmanager
def in_one_block(picture: Image.Image) -> Iterator[None]:
    """Load a picture inside this, so that `to_rgb` can overwrite it."""
    use_one_block = Image.core.set_use_block_allocator  # type: ignore[attr-defined]
    use_one_block(_is_worth_overwriting(picture))
    try:
        yield
    finally:
        use_one_block(False)


def to_rgb(
    picture: Image.Image,
    background: Colour,
    to_srgb: Callable[[Image.Image], Image.Image] | None = None,
    *,
    overwrite: bool = False,
) -> Image.Image:
    """Converts a large picture in bands, so that no step makes another copy of all of it."""
    if picture.mode == "RGB" and not (to_srgb or picture.has_transparency_data):
        return picture
    levels = _range_of(picture) if picture.mode.startswith(("I", "F")) else None

    def convert(band: Image.Image) -> Image.Image:
        band = _to_8_bits(band, *levels) if levels else band
        if not band.has_transparency_data:
            return to_srgb(band) if to_srgb else band.convert("RGB")
        layer = band.convert("RGBA")
        canvas = Image.new("RGB", band.size, background)
        canvas.paste(to_srgb(layer) if to_srgb else layer, mask=layer)
        return canvas

    if math.prod(picture.size) <= _LARGE_PIXELS:
        return convert(picture)
    if not (overwrite and _is_worth_overwriting(picture)):
        whole = Image.new("RGB", picture.size)
        for box in _bands(picture):
            whole.paste(convert(picture.crop(box)), box)
        return whole
    # Pillow stores each of these modes in 4 bytes a pixel. Arrow shares them under another mode.
    for box in _bands(picture):
        band = convert(picture.crop(box))
        picture.paste(Image.fromarrow(band, picture.mode, band.size), box)
    return Image.fromarrow(picture, "RGB", picture.size)


def _is_worth_overwriting(picture: Image.Image) -> bool:
    fits = _LARGE_PIXELS < math.prod(picture.size) < _MAX_PIXELS_IN_A_BLOCK
    return fits and picture.width <= _BAND_PIXELS and picture.mode in ("RGB", "RGBA", "LA", "CMYK")


def _bands(picture: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    rows = max(1, _BAND_PIXELS // picture.width)
    for top in range(0, picture.height, rows):
        yield 0, top, picture.width, min(top + rows, picture.height)


def _to_8_bits(picture: Image.Image, black: float, white: float) -> Image.Image:
    """Scales 16-bit, 32-bit and float greyscale. Pillow's own conversion would clip it to white."""
    samples = np.asarray(picture)
    levels = samples.astype(np.float32)
    np.nan_to_num(levels, copy=False, nan=black, posinf=white, neginf=black)
    levels *= 255 / (white - black)
    levels -= 255 * black / (white - black)
    grey = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(samples != picture.info["transparency"]))
    return grey


def _range_of(picture: Image.Image) -> tuple[float, float]:
    """Float and 32-bit images do not declare a range. Uses the first common one that fits."""
    if picture.mode.startswith("I;16"):
        return 0.0, 65535.0
    low = high = 0.0
    for box in _bands(picture):
        levels = np.asarray(picture.crop(box), np.float32)
        finite = np.isfinite(levels)
        low = float(levels.min(where=finite, initial=low))
        high = float(levels.max(where=finite, initial=high))
    for white in (1.0, 255.0, 65535.0):
        # Resampling and sharpening can overshoot either end of the range a little.
        if low >= -0.1 * high and high <= 1.1 * white:
            return 0.0, white
    return low, high
