"""Chooses which frames the model sees."""

import numpy as np

from tandem_encoder.media.motion import Look, where_it_changes
from tandem_encoder.media.timeline import Indices, Timeline, Window, distinct
from tandem_encoder.media.types import FrameOptions, MediaLimits

EVERY_FRAME = -1
DEFAULT_FPS = 2.0
DEFAULT_MIN_FRAMES = 4
DEFAULT_MAX_FRAMES = 32


def choose_frames(
    timeline: Timeline, options: FrameOptions, limits: MediaLimits, look: Look
) -> Indices:
    """Ascending and distinct. Only `motion` calls `look`."""
    window = timeline.window(options.start_s, options.end_s)
    chosen = _uniform(window, options, limits)
    if options.sampling == "keyframes":
        chosen = _nearest_keyframes(window, chosen)
    limits.check_frame_count(len(chosen))
    if options.sampling == "motion":
        chosen = where_it_changes(window, chosen, look)
    return chosen


def _uniform(window: Window, options: FrameOptions, limits: MediaLimits) -> Indices:
    offers = []
    if options.num_frames is not None:
        every = options.num_frames == EVERY_FRAME
        offers.append(window.frames if every else window.evenly(options.num_frames))
    if options.fps is not None:
        every = options.fps == EVERY_FRAME
        offers.append(window.frames if every else _on_grid(window, options.fps))
    ceiling = options.max_frames
    if not offers:
        grid = _on_grid(window, DEFAULT_FPS)
        offers.append(max(grid, window.evenly(DEFAULT_MIN_FRAMES), key=len))
        ceiling = ceiling or min(DEFAULT_MAX_FRAMES, limits.max_frames)
    if ceiling is not None:
        offers.append(window.evenly(ceiling))
    return min(offers, key=len)


def _on_grid(window: Window, fps: float) -> Indices:
    """The frames shown at multiples of 1/fps, so that overlapping windows agree."""
    # Counting the ticks before each edge costs the same however high the rate is.
    ticks_before = np.ceil(window.edges_s * min(fps, 1e6) * (1 - 1e-12))
    chosen = window.frames[np.diff(ticks_before) > 0]
    return chosen if len(chosen) else window.evenly(1)


def _nearest_keyframes(window: Window, wanted: Indices) -> Indices:
    keyframes = window.keyframes
    if len(keyframes) == 0:
        return window.evenly(1)
    if len(keyframes) <= len(wanted):
        return keyframes
    times_s = window.timeline.times_s
    halfway_s = (times_s[keyframes[:-1]] + times_s[keyframes[1:]]) / 2
    return distinct(keyframes, np.searchsorted(halfway_s, times_s[wanted]))
