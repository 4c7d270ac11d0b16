"""Finds the parts of a fixed camera's frames that changed, from thumbnails of the frames."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tandem_encoder.media.preprocessing import Masks, Pixels

# A thumbnail's pixel is the mean of this many pixels a side, which averages sensor noise away.
SHRINK = 4
_STRONG = 2  # A change is strong if it is this many times the threshold. Shadows seldom are.
_MOSTLY = 0.75  # If more than this share of a frame changed, all of it runs.
_MAX_GAIN = 1.15  # A camera's exposure drifts by less. A lamp that is switched changes more.
_BLACK = 8  # It is added to each level, so that a ratio of dark pixels is not only noise.


def find_changes(
    thumbnails: Sequence[Pixels],
    grid: tuple[int, int],
    *,
    cell: int,
    group: int,
    margin: int,
    threshold: float,
    max_work: float,
) -> Masks:
    """Returns the cells that must run. A unit in which all do is a key frame.

    Cells have `cell` pixels a side, and run in squares of `group` cells a side. Cells within
    `margin` of a strong change run too, because a tower writes much of an object into the patches
    around it. The cells from one key frame to the next add up to at most `max_work` whole units.
    """
    tops, lefts = (np.arange(cells) * cell // SHRINK for cells in grid)
    # Each part of the reference has the pixels that it last ran with, so drift cannot build up.
    reference = thumbnails[0].astype(np.float32) + _BLACK
    heights, widths = np.diff([*tops, reference.shape[1]]), np.diff([*lefts, reference.shape[2]])
    masks, work = np.ones((len(thumbnails), *grid), np.bool_), 1.0
    for mask, thumbnail in zip(masks[1:], thumbnails[1:], strict=True):
        levels = thumbnail.astype(np.float32) + _BLACK
        evened = levels * _gain(reference, levels) if threshold else levels
        by_line = np.maximum.reduceat(abs(evened - reference).max(axis=0), tops)
        differences = np.maximum.reduceat(by_line, lefts, axis=1).max(axis=2)
        strong = np.pad(differences > _STRONG * threshold, margin)
        near = sliding_window_view(strong, (2 * margin + 1,) * 2).any(axis=(2, 3))
        changed = _in_groups(near | (differences > threshold), group)
        work += changed.mean()
        if changed.mean() > _MOSTLY or work > max_work:
            reference, work = levels, 1.0
        else:
            mask[:] = changed
            pixels = changed.repeat(heights, axis=0).repeat(widths, axis=1)
            reference[:, pixels] = evened[:, pixels]
    return masks


def _in_groups(changed: NDArray[np.bool_], side: int) -> NDArray[np.bool_]:
    for axis, length in enumerate(changed.shape):
        groups = np.logical_or.reduceat(changed, np.arange(0, length, side), axis)
        changed = groups.take(np.arange(length) // side, axis)
    return changed


def _gain(reference: NDArray[np.float32], levels: NDArray[np.float32]) -> NDArray[np.float32]:
    """The factor, for each frame and colour, that undoes a drift of exposure or white balance."""
    ratios = reference[:, ::2, ::2] / levels[:, ::2, ::2]
    gain: NDArray[np.float32] = np.median(ratios, axis=(1, 2), keepdims=True)
    return gain.clip(1 / _MAX_GAIN, _MAX_GAIN)
