"""Turns a decoded picture into what a viewer would show: upright, opaque, 8-bit RGB."""

import numpy as np
from PIL import Image, ImageOps

from tandem_encoder.media.types import Colour, Size

Turn = Image.Transpose | None

_SIDEWAYS = (
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
)


def turned_size(size: Size, turn: Turn) -> Size:
    return (size[1], size[0]) if turn in _SIDEWAYS else size


def turned(picture: Image.Image, turn: Turn) -> Image.Image:
    return picture if turn is None else picture.transpose(turn)


def fitted(picture: Image.Image, size: Size, background: Colour) -> Image.Image:
    """Brings a frame to the size of its video, with bars rather than distortion."""
    if picture.size == size:
        return picture
    scale = min(size[0] / picture.width, size[1] / picture.height)
    if min(picture.size) * scale < 1:  # A sliver, which padding would round away.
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
    """Scales deep greys, which Pillow's own conversion would clip to white."""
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
    """Floats and 32-bit integers declare no white: take the first usual range that fits."""
    finite = np.isfinite(levels)
    low = float(levels.min(where=finite, initial=0))
    high = float(levels.max(where=finite, initial=0))
    for white in (1.0, 255.0, 65535.0):
        # Resampling and sharpening ring a little past either end.
        if low >= -0.1 * high and high <= 1.1 * white:
            return 0.0, white
    return low, high
