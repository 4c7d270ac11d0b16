"""`sampling=motion`: takes more frames where a fixed camera's picture changes."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from PIL import Image

from tandem_encoder.media.timeline import Floats, Indices, Window, middles, take_distinct

FrameReader = Callable[[Indices], Iterable[Image.Image]]

THUMBNAIL_SIZE = (64, 64)  # Frames are compared at this size.
_MAX_COMPARED_FRAMES = 256
_NOISE_LEVELS = 10  # Out of 255. Grain and compression change a thumbnail's pixel by less.
_UNIFORM_SHARE = 0.2  # This share of the frames is spread evenly, so quiet parts are also seen.


def choose_by_motion(window: Window, uniform: Indices, read_frames: FrameReader) -> Indices:
    """Chooses as many frames as `uniform` has. Returns `uniform` if nothing moves."""
    if len(uniform) == len(window.frames):
        return uniform
    compared = _frames_to_compare(window)
    changes = _changes(read_frames(compared))
    if not changes.any():
        return uniform
    # Mix the cumulative change and the elapsed time into a CDF, and sample it at equal steps.
    edges = np.append(window.frames, window.frames[-1] + 1)
    change = np.interp(edges, compared + 1, np.cumsum([0, *changes])) / changes.sum()
    time = (window.edges_s - window.start_s) / (window.end_s - window.start_s)
    cdf = (1 - _UNIFORM_SHARE) * change + _UNIFORM_SHARE * time
    return take_distinct(window.frames, np.searchsorted(cdf, middles(len(uniform))) - 1)


def _frames_to_compare(window: Window) -> Indices:
    # A long recording has enough keyframes, and they are much faster to decode.
    keyframes = window.keyframes
    candidates = keyframes if len(keyframes) >= _MAX_COMPARED_FRAMES else window.frames
    indices = np.linspace(0, len(candidates) - 1, min(_MAX_COMPARED_FRAMES, len(candidates)))
    return candidates[indices.round().astype(np.intp)]


def _changes(pictures: Iterable[Image.Image]) -> Floats:
    """How much each picture differs from the one before it."""
    thumbnails = (picture.resize(THUMBNAIL_SIZE, Image.Resampling.BOX) for picture in pictures)
    arrays = (np.asarray(thumbnail, np.int16) for thumbnail in thumbnails)
    steps = np.array([abs(after - before).max(axis=2) for before, after in pairwise(arrays)])
    # A pixel that always flickers, from leaves or sensor noise, gets a higher threshold.
    noise = np.percentile(steps, 25, axis=0)
    moved: Floats = (steps > np.maximum(_NOISE_LEVELS, 4 * noise)).mean(axis=(1, 2))
    # Without the square root, a light that is switched on would outweigh a person walking by.
    return np.sqrt(moved)
