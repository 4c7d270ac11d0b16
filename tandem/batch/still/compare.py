"""Decides whether two pictures from a fixed camera show the same scene.

Two kinds of difference count. One is a solid patch, which is wider than the strokes of a clock's
digits or the edge of someone who sways. The other is a small spot of a colour that the other
picture has nowhere near it. A new digit has the colours of the digit before it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]  # The Y, U and V planes, in full range.

PICTURE_PIXELS = 384 * 216  # The sizes below are in pixels of such a picture.
_PATCH, _PATCH_PIXELS = (8, 6), 42  # A height and a width, and how many of the pixels must differ.
_SPOT, _SPOT_PIXELS = (4, 3), 8
_NEAR = (7, 13)
_MAX_EXPOSURE_DRIFT = 1.12
_BLACK = 16  # Added to both sides of a ratio, which would otherwise be noise in the dark.


@dataclass(frozen=True, slots=True)
class Scene:
    """What a window shows, if nothing changes within it."""

    first: Picture
    last: Picture


def scene_of(pictures: Iterable[Picture]) -> Scene | None:
    """Returns None at the first change, so the rest of a busy window is never decoded."""
    first = last = None
    for last in pictures:
        if first is None:
            first = last
        elif differ(first, last):
            return None
    return None if first is None or last is None else Scene(first, last)


def is_still(scene: Scene | None, answered: Scene | None) -> bool:
    """Whether the answer to an earlier window also holds for this one.

    An answer to a window with a change never does: it may be about someone who has since left.
    """
    if scene is None or answered is None:
        return False
    return not (differ(answered.first, scene.first) or differ(answered.first, scene.last))


def differ(before: Picture, after: Picture) -> bool:
    if before.shape != after.shape:
        return True
    old, new = (picture[:, ::5, ::5].astype(np.float32) + _BLACK for picture in (before, after))
    gain = float(np.median(new[0] / old[0]))
    if not 1 / _MAX_EXPOSURE_DRIFT < gain < _MAX_EXPOSURE_DRIFT:
        return True
    # People stand out less from a dark scene.
    least = float(np.clip(old[0].mean() / 8, 6, 16))
    old[0] *= gain
    noise = np.median(np.abs(new - old), axis=(1, 2))
    planes = zip(before, after, (gain, 1, 1), noise.tolist(), strict=True)
    return any(_plane_differs(*plane, least) for plane in planes)


def _plane_differs(
    before: Picture, after: Picture, gain: float, noise: float, least: float
) -> bool:
    old, new = before.astype(np.int16), after.astype(np.int16)
    # Overlays and highlights do not follow the exposure, so a pixel may have either value.
    exposed = ((before + np.float32(_BLACK)) * gain - _BLACK).astype(np.int16) if gain != 1 else old
    low, high = np.minimum(old, exposed), np.maximum(old, exposed)
    limit = round(least + 1.5 * noise)
    brighter, darker = new > high + limit, new < low - limit
    if np.count_nonzero(brighter | darker) < _SPOT_PIXELS:
        return False
    if any(_has_cluster(mask, _PATCH, _PATCH_PIXELS) for mask in (brighter, darker)):
        return True
    appeared = _is_foreign(new, low, high, limit)
    left = _is_foreign(low, new, new, limit) & _is_foreign(high, new, new, limit)
    return _has_cluster(appeared | left, _SPOT, _SPOT_PIXELS)


def _is_foreign(
    values: NDArray[np.int16], low: NDArray[np.int16], high: NDArray[np.int16], limit: int
) -> NDArray[np.bool_]:
    """Marks the values that are outside the range of the other picture's pixels nearby."""
    margins = [(side // 2, side // 2) for side in _NEAR]
    low = _slide(np.minimum, np.pad(low, margins, "edge"), _NEAR)
    high = _slide(np.maximum, np.pad(high, margins, "edge"), _NEAR)
    # A thin stroke is blurred, so its brightness depends on how it falls on the pixels.
    slack = limit + (high - low) // 2
    is_foreign: NDArray[np.bool_] = (values < low - slack) | (values > high + slack)
    return is_foreign


def _has_cluster(mask: NDArray[np.bool_], size: tuple[int, int], pixels: int) -> bool:
    return bool((_slide(np.add, mask.view(np.uint8), size) >= pixels).any())


def _slide(combine: np.ufunc, values: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Combines the values in every rectangle of this size."""
    for length in size:
        count = max(len(values) - length + 1, 0)
        combined = values[:count].copy(order="K")
        for offset in range(1, length):
            combine(combined, values[offset : offset + count], out=combined)
        values = combined.T
    return values
