"""Reads from a still's metadata how a viewer shows it: its colours and the shape of its pixels."""

import math
from dataclasses import dataclass
from numbers import Real

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ICCPROFILE, TiffImageFile

from tandem_encoder.media.image import colour, headers
from tandem_encoder.media.image.icc import SRGB_CHROMATICITIES
from tandem_encoder.media.types import Size

# A smaller difference between the two resolutions is rounding. A larger one is a wrong value.
_STRETCHES = 1.02, 5.0
_SRGB_GAMMAS = 2.1, 2.3  # A PNG writes sRGB as a gamma of about 2.2.


@dataclass(frozen=True, slots=True)
class Display:
    square_size: Size  # The size of the decoded picture, once its pixels are square.
    colours: colour.Conversion | None
    warnings: tuple[str, ...]


def display_of(image: Image.Image, data: bytes) -> Display:
    properties = headers.heif_properties(data) if image.format in ("HEIF", "AVIF") else {}
    warnings, colours = [], None
    try:
        colours = _colours(image, data, properties)
    except colour.UnusableColours as problem:
        warnings.append(f"The image's {problem}, so its colours are taken as sRGB.")
    if _has_ambiguous_aspect(image):
        warnings.append(
            "The image gives the shape of its pixels in a field that programs write in opposite "
            "ways. The pixels are taken as square, as in a browser."
        )
    size = _square_size(image.size, *_pixel_shape(image, data, properties))
    return Display(size, colours, tuple(warnings))


def _colours(
    image: Image.Image, data: bytes, properties: dict[bytes, bytes]
) -> colour.Conversion | None:
    """Each format has several ways to describe its colours. They are tried in its own order."""
    info = image.info
    if image.format == "PNG" and len(cicp := headers.png_chunk(data, b"cICP") or b"") == 4:
        return colour.from_code_points(cicp[0], cicp[1])
    if isinstance(image, TiffImageFile):  # Its `info` keeps the profile of an earlier page.
        info = {"icc_profile": profile} if (profile := image.tag_v2.get(ICCPROFILE)) else {}
    code_points = _code_points(image, properties)
    has_profile = info.get("icc_profile", b"") != b""  # Pillow gives None for a broken one.
    if code_points and (colour.is_hdr(code_points[1]) or not has_profile):
        return colour.from_code_points(*code_points)
    if has_profile:
        return colour.from_profile(info["icc_profile"], image.mode)
    if image.format == "PNG" and info.get("gamma") and "srgb" not in info:
        gamma = 1 / info["gamma"]
        return colour.from_chromaticities(
            info.get("chromaticity", SRGB_CHROMATICITIES),
            None if _SRGB_GAMMAS[0] < gamma < _SRGB_GAMMAS[1] else gamma,
        )
    return None


def _code_points(image: Image.Image, properties: dict[bytes, bytes]) -> tuple[int, int] | None:
    if nclx := properties.get(b"nclx"):
        return int.from_bytes(nclx[:2]), int.from_bytes(nclx[2:4])
    if of_tiles := image.info.get("nclx_profile"):
        return of_tiles["color_primaries"], of_tiles["transfer_characteristics"]
    return None


def _pixel_shape(
    image: Image.Image, data: bytes, properties: dict[bytes, bytes]
) -> tuple[object, object]:
    """The width and the height of a decoded pixel, in any unit."""
    if isinstance(image, TiffImageFile):
        across, down = (image.tag_v2.get(tag) for tag in (Tag.XResolution, Tag.YResolution))
        is_turned = image.tag_v2.get(Tag.Orientation) in (5, 6, 7, 8)
        return (across, down) if is_turned else (down, across)
    if pasp := properties.get(b"pasp"):
        width, height = int.from_bytes(pasp[:4]), int.from_bytes(pasp[4:8])
        is_turned = image.format == "HEIF" and int.from_bytes(properties.get(b"irot", b"")) % 2 == 1
        return (height, width) if is_turned else (width, height)
    if image.format == "GIF" and data[12]:
        return data[12] + 15, 64
    if "jfif_density" in image.info:
        return 1, 1
    across, down = image.info.get("dpi", (1, 1))
    return down, across


def _has_ambiguous_aspect(image: Image.Image) -> bool:
    """The standards mean a number of pixels for each length. FFmpeg means a pixel's size."""
    pair = image.info.get("jfif_density") or image.info.get("aspect")
    return pair is not None and _square_size(image.size, *pair) != image.size


def _square_size(size: Size, width: object, height: object) -> Size:
    """Stretches one side and never shrinks the other, so that no detail is lost."""
    if not (isinstance(width, Real) and isinstance(height, Real)):
        return size
    narrow, wide = sorted((float(width), float(height)))
    stretch = wide / narrow if narrow > 0 else math.nan
    if not _STRETCHES[0] < stretch < _STRETCHES[1]:
        return size
    if float(width) > float(height):
        return round(size[0] * stretch), size[1]
    return size[0], round(size[1] * stretch)
