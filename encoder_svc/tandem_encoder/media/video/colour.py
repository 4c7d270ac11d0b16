"""Converts a decoded frame to sRGB, with the colour management of FFmpeg and Pillow."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import av
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.image.colour import Conversion, from_code_points, is_hdr

TONE_MAP, WIDE_GAMUT, ASSUMED_MATRIX = "tone map", "wide gamut", "assumed matrix"

_UNSPECIFIED_MATRIX = 2
_WIDE_PRIMARIES = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)


def colour_conversions(frame: av.VideoFrame) -> list[str]:
    """Names what the frame needs, except the tone mapping of HDR10, which is always done."""
    needed = [ASSUMED_MATRIX] if _assumed_matrix(frame) else []
    if _is_hdr10(frame):
        return needed
    if is_hdr(frame.color_trc):
        return [*needed, TONE_MAP]
    return [*needed, WIDE_GAMUT] if frame.color_primaries in _WIDE_PRIMARIES else needed


def as_image(
    frame: av.VideoFrame, conversions: Collection[str], converter: VideoReformatter
) -> Image.Image:
    """Makes only the conversions that are named, because a handle must name each one."""
    needed = set(colour_conversions(frame)).intersection(conversions)
    has_alpha = any(component.is_alpha for component in frame.format.components)
    target: dict[str, Any] = {"format": "rgba" if has_alpha else "rgb24"}
    if ASSUMED_MATRIX in needed:
        target["src_colorspace"] = _assumed_matrix(frame)
    if _is_hdr10(frame):
        target |= {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
        converter = _hdr10_converter(frame.width, frame.height, frame.format.name)
    picture = converted(frame, converter, **target)
    if needed <= {ASSUMED_MATRIX} or not (conversion := _to_srgb(frame)):
        return picture
    in_srgb = conversion.apply(picture)
    if has_alpha:
        in_srgb.putalpha(picture.getchannel("A"))
    return in_srgb


def converted(frame: av.VideoFrame, converter: VideoReformatter, **target: Any) -> Image.Image:
    try:
        return Image.fromarray(converter.reformat(frame, threads=1, **target).to_ndarray())
    except av.FFmpegError as error:
        raise InvalidMedia(
            f"The video's colours ({frame.format.name}, colour matrix {frame.colorspace}) cannot "
            "be converted to RGB. Encode it again with BT.709 colours."
        ) from error


@lru_cache(maxsize=2)  # Each holds buffers for a whole frame.
def _hdr10_converter(*size_and_format: object) -> VideoReformatter:
    """FFmpeg takes seconds to fill a converter's lookup table, and again for any other size."""
    return VideoReformatter()


def _to_srgb(frame: av.VideoFrame) -> Conversion | None:
    """Uses the tables of stills, which serve every size."""
    primaries = frame.color_primaries
    if is_hdr(frame.color_trc):
        is_named = primaries in (ColorPrimaries.BT709, *_WIDE_PRIMARIES)
        return from_code_points(primaries if is_named else ColorPrimaries.BT2020, frame.color_trc)
    # Other SDR video is shown as if it had sRGB's transfer function, and so is this.
    return from_code_points(primaries, ColorTrc.IEC61966_2_1)


def _is_hdr10(frame: av.VideoFrame) -> bool:
    return (frame.color_trc, frame.color_primaries) == (ColorTrc.SMPTE2084, ColorPrimaries.BT2020)


def _assumed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """The matrix that players use for a frame with no tag, unless it is FFmpeg's BT.601."""
    is_yuv = len(frame.format.components) >= 3 and not frame.format.is_rgb
    if frame.colorspace != _UNSPECIFIED_MATRIX or not is_yuv:
        return None
    if frame.color_primaries == ColorPrimaries.BT2020 or is_hdr(frame.color_trc):
        return Colorspace.BT2020
    short_side, long_side = sorted((frame.width, frame.height))
    return Colorspace.ITU709 if long_side >= 1280 or short_side > 576 else None
