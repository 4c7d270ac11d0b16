"""Converts a still's colours to sRGB, from its ICC profile or from its CICP code points."""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image, ImageCms, ImageFilter

from tandem_encoder.media.image.icc import SRGB_CHROMATICITIES, Chromaticities, matrix_profile

_D65 = 0.3127, 0.329
# By their codes in ITU-T H.273. Code 2 means that the file does not say.
_CHROMATICITIES: dict[int, Chromaticities] = {
    1: SRGB_CHROMATICITIES,
    2: SRGB_CHROMATICITIES,
    4: (0.31, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
}
# None is the curve of sRGB, with which browsers also show the curves of SDR video.
_GAMMAS = dict.fromkeys((1, 2, 6, 7, 13, 14, 15)) | {4: 2.2, 5: 2.8, 8: 1.0}
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_MODE_FOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_SAME_LEVELS = 2  # The many profiles of sRGB differ from each other by up to this much.
_LUT_SIDE = 65


class UnusableColours(Exception):
    """Its message names what cannot be used."""


@dataclass(frozen=True, slots=True)
class Conversion:
    name: str
    apply: Callable[[Image.Image], Image.Image]  # Takes any 8-bit mode, and returns RGB.


def from_profile(profile: object, mode: str) -> Conversion | None:
    """Returns None if the profile changes nothing."""
    if mode == "LAB":  # Its values do not depend on a device.
        return None
    if not isinstance(profile, bytes):
        raise UnusableColours("colour profile is damaged")
    return _from_profile(profile, "CMYK" if mode == "CMYK" else Image.getmodebase(mode))


def from_code_points(primaries: int, transfer: int) -> Conversion | None:
    if primaries in _CHROMATICITIES and is_hdr(transfer):
        return Conversion(
            "tone map", lambda band: band.convert("RGB").filter(_tone_map(primaries, transfer))
        )
    if primaries not in _CHROMATICITIES or transfer not in _GAMMAS:
        raise UnusableColours(f"colour space (primaries {primaries}, transfer {transfer}) is rare")
    return from_chromaticities(_CHROMATICITIES[primaries], _GAMMAS[transfer])


def from_chromaticities(chromaticities: Chromaticities, gamma: float | None) -> Conversion | None:
    if gamma is None and chromaticities == SRGB_CHROMATICITIES:
        return None
    try:
        return _from_profile(matrix_profile(chromaticities, gamma), "RGB")
    except (ValueError, ArithmeticError, struct.error) as error:
        raise UnusableColours("gamma or primaries are impossible") from error


def is_hdr(transfer: int) -> bool:
    return transfer in _HDR_TRANSFERS


@lru_cache(4)  # A camera puts the same profile in each of its files.
def _from_profile(data: bytes, picture_mode: str) -> Conversion | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        mode = _MODE_FOR_SPACE[profile.profile.xcolor_space]
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError) as error:
        raise UnusableColours("colour profile is damaged") from error
    # Grey is a part of RGB, but no other profile fits a picture of another kind.
    if mode != picture_mode and (mode != "RGB" or picture_mode == "CMYK"):
        raise UnusableColours(
            f"colour profile is for {profile.profile.xcolor_space.strip()} pixels"
        )

    def apply(band: Image.Image) -> Image.Image:
        return transform.apply(band.convert(mode))

    sample = Image.fromarray(_colour_cube(16, np.uint8)).convert(mode)
    change = np.asarray(apply(sample), int) - np.asarray(sample.convert("RGB"))
    return Conversion("to sRGB", apply) if np.abs(change).max() > _SAME_LEVELS else None


@lru_cache(4)
def _tone_map(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """FFmpeg takes seconds to prepare for each picture size. So it maps one table for them all."""
    frame = av.VideoFrame.from_ndarray(_colour_cube(_LUT_SIDE, np.uint16), "rgb48le")
    # HDR that names no primaries has those of BT.2020.
    frame.color_primaries = ColorPrimaries.BT2020 if primaries == 2 else primaries
    frame.color_trc = transfer
    mapped = frame.reformat(
        dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709, threads=1
    )
    return ImageFilter.Color3DLUT(_LUT_SIDE, (mapped.to_ndarray() / 65535).ravel())


def _colour_cube(side: int, dtype: type[np.uint8 | np.uint16]) -> np.ndarray:
    """A picture of evenly spaced colours. Red changes fastest, and blue slowest."""
    levels = np.linspace(0, np.iinfo(dtype).max, side).round().astype(dtype)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    return np.stack([red, green, blue], -1).reshape(side, side * side, 3)
