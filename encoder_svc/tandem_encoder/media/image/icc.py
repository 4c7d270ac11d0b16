"""Writes an ICC profile for a file that describes its colours by numbers. Pillow cannot do that."""

import struct

import numpy as np
from numpy.typing import ArrayLike

# The x and y of white, red, green and blue, as in a PNG's cHRM chunk.
Chromaticities = tuple[float, ...]

SRGB_CHROMATICITIES = 0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06
_SRGB_CURVE = 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045
_D50 = np.array([0.9642, 1, 0.8249])  # The white of every ICC profile.
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_HEADER_BYTES = 128


def matrix_profile(chromaticities: Chromaticities, gamma: float | None) -> bytes:
    """Without a gamma, the profile has the curve of sRGB."""
    kind, parameters = (3, _SRGB_CURVE) if gamma is None else (0, (gamma,))
    curve = struct.pack(">4s4xH2x", b"para", kind) + _fixed_point(parameters)
    tags = {}
    for channel, colorant in zip("rgb", _to_xyz(chromaticities).T, strict=True):
        tags[f"{channel}XYZ"] = b"XYZ \0\0\0\0" + _fixed_point(colorant)
        tags[f"{channel}TRC"] = curve
    index, body = struct.pack(">I", len(tags)), b""
    start = _HEADER_BYTES + 4 + 12 * len(tags)
    for name, value in tags.items():
        index += struct.pack(">4sII", name.encode(), start + len(body), len(value))
        body += value
    header = struct.pack(">I4xB3x12s12x4s", start + len(body), 4, b"mntrRGB XYZ ", b"acsp")
    return header.ljust(_HEADER_BYTES, b"\0") + index + body


def _to_xyz(chromaticities: Chromaticities) -> np.ndarray:
    x, y = np.reshape(chromaticities, (4, 2)).T
    points = np.array([x, y, 1 - x - y])
    with np.errstate(all="raise"):
        white, primaries = points[:, 0] / y[0], points[:, 1:]
        to_xyz = primaries * np.linalg.solve(primaries, white)
        gains = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
        return np.linalg.solve(_BRADFORD, gains @ _BRADFORD @ to_xyz)


def _fixed_point(values: ArrayLike) -> bytes:
    return b"".join(struct.pack(">i", round(value * 65536)) for value in np.ravel(values).tolist())
