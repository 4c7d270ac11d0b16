"""Turns a decoded picture into what a viewer would show: upright, opaque, 8-bit RGB."""

import numpy as np
from PIL import Image, ImageOps

from tandem_encoder.media.types import Colour, Size

Transpose = Image.Transpose | None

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


def to_rgb(picture: Image.Image, background: Colour) -> Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture.convert("RGBA")
    canvas = Image.new("RGB", picture.size, background)
    canvas.paste(layer, mask=layer)
    return canvas


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Scales 16-bit, 32-bit and float greyscale. Pillow's own conversion would clip it to white."""
    samples = np.asarray(picture)
    levels = samples.astype(np.float32)
    black, white = (0.0, 65535.0) if picture.mode.startswith("I;16") else _likely_range(levels)
    np.nan_to_num(levels, copy=False, nan=black, posinf=white, neginf=black)
    levels *= 255 / (white - black)
    levels -= 255 * black / (white - black)
    grey = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(samples != picture.info["transparency"]))
    return grey


def _likely_range(levels: np.ndarray) -> tuple[float, float]:
    """Float and 32-bit images do not declare a range. Uses the first common one that fits."""
    finite = np.isfinite(levels)
    low = float(levels.min(where=finite, initial=0))
    high = float(levels.max(where=finite, initial=0))
    for white in (1.0, 255.0, 65535.0):
        # Resampling and sharpening can overshoot either end of the range a little.
        if low >= -0.1 * high and high <= 1.1 * white:
            return 0.0, white
    return low, high
