"""Spends a number of frames where a fixed camera's picture changes."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np
from PIL import Image

from tandem_encoder.media.timeline import Floats, Indices, Window, distinct, middles

Look = Callable[[Indices], Iterable[Image.Image]]

_PROBES = 256
CELLS = (64, 64)
_NOISE_LEVELS = 10  # Of 255. Grain and compression move a cell's average by less.
_EVEN_SHARE = 0.2  # Spread over the whole window, so that quiet stretches are still seen.


def where_it_changes(window: Window, even: Indices, look: Look) -> Indices:
    """As many frames as `even`, which is also the answer if nothing moves."""
    if len(even) == len(window.frames):
        return even
    probes = _probes(window)
    changes = _changes(look(probes))
    if not changes.any():
        return even
    # Running totals, at each frame's edges, of the change and of the time that have passed.
    edges = np.append(window.frames, window.frames[-1] + 1)
    change = np.interp(edges, probes + 1, np.cumsum([0, *changes])) / changes.sum()
    time = (window.edges_s - window.start_s) / (window.end_s - window.start_s)
    interest = (1 - _EVEN_SHARE) * change + _EVEN_SHARE * time
    return distinct(window.frames, np.searchsorted(interest, middles(len(even))) - 1)


def _probes(window: Window) -> Indices:
    # In a long recording keyframes are dense enough, and far cheaper to decode.
    keyframes = window.keyframes
    candidates = keyframes if len(keyframes) >= _PROBES else window.frames
    places = np.linspace(0, len(candidates) - 1, min(_PROBES, len(candidates)))
    return candidates[places.round().astype(np.intp)]


def _changes(pictures: Iterable[Image.Image]) -> Floats:
    small = (picture.resize(CELLS, Image.Resampling.BOX) for picture in pictures)
    cells = (np.asarray(picture, np.int16) for picture in small)
    steps = np.array([abs(after - before).max(axis=2) for before, after in pairwise(cells)])
    # A cell that is never still, with leaves or a noisy sensor in it, has to change by more.
    unrest = np.percentile(steps, 25, axis=0)
    moved: Floats = (steps > np.maximum(_NOISE_LEVELS, 4 * unrest)).mean(axis=(1, 2))
    # The root keeps a light being switched on from outweighing someone walking by.
    return np.sqrt(moved)
