"""Chooses which frames the model sees."""

import numpy as np

from tandem_encoder.media.motion import FrameReader, choose_by_motion
from tandem_encoder.media.timeline import Indices, Timeline, Window, take_distinct
from tandem_encoder.media.types import FrameOptions, MediaLimits

EVERY_FRAME = -1
DEFAULT_FPS = 2.0
DEFAULT_MIN_FRAMES = 4
DEFAULT_MAX_FRAMES = 32


def choose_frames(
    timeline: Timeline, options: FrameOptions, limits: MediaLimits, read_frames: FrameReader
) -> Indices:
    """Returns distinct frame indices in order. Only motion sampling calls `read_frames`."""
    window = timeline.window(options.start_s, options.end_s)
    chosen = _uniform(window, options, limits)
    if options.sampling == "keyframes":
        chosen = _nearest_keyframes(window, chosen)
    limits.check_frame_count(len(chosen))
    if options.sampling == "motion":
        chosen = choose_by_motion(window, chosen, read_frames)
    return chosen


def _uniform(window: Window, options: FrameOptions, limits: MediaLimits) -> Indices:
    """Each option proposes a set of frames, and the smallest set wins."""
    proposals = []
    if options.num_frames is not None:
        every = options.num_frames == EVERY_FRAME
        proposals.append(window.frames if every else window.evenly(options.num_frames))
    if options.fps is not None:
        every = options.fps == EVERY_FRAME
        proposals.append(window.frames if every else _on_grid(window, options.fps))
    max_frames = options.max_frames
    if not proposals:
        grid = _on_grid(window, DEFAULT_FPS)
        proposals.append(max(grid, window.evenly(DEFAULT_MIN_FRAMES), key=len))
        max_frames = max_frames or min(DEFAULT_MAX_FRAMES, limits.max_frames)
    if max_frames is not None:
        proposals.append(window.evenly(max_frames))
    return min(proposals, key=len)


def _on_grid(window: Window, fps: float) -> Indices:
    """The frames shown at multiples of 1/fps. Overlapping windows then choose the same frames."""
    # Count the ticks before each frame. Listing the ticks would be slow for a very high fps.
    ticks_before = np.ceil(window.edges_s * min(fps, 1e6) * (1 - 1e-12))
    chosen = window.frames[np.diff(ticks_before) > 0]
    return chosen if len(chosen) else window.evenly(1)


def _nearest_keyframes(window: Window, wanted: Indices) -> Indices:
    keyframes = window.keyframes
    if len(keyframes) == 0:
        return window.evenly(1)
    if len(keyframes) <= len(wanted):
        return keyframes
    return take_distinct(keyframes, window.timeline.nearest(keyframes, wanted))
