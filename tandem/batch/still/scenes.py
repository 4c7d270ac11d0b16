"""Reduces a window of a video to small pictures, and those to a scene."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from tandem.batch.still.compare import PICTURE_PIXELS, Picture, Scene, scene_of
from tandem.batch.still.frames import Unreadable, frames_from, open_video

_INTERVAL_S = 0.19  # Someone who crosses the picture in one second is in several pictures.
_END_MARGIN_S = 1


def read_scene(path: Path, start_s: float, end_s: float | None) -> Scene | None:
    with open_video(path) as stream:
        if sum(other.frames != 1 for other in stream.container.streams.video) > 1:
            raise Unreadable("The file has several video tracks.")  # The server may read another.
        frames = _sample(frames_from(path, stream, start_s), start_s, end_s)
        scaler = VideoReformatter()
        return scene_of(_small(frame, scaler) for frame in frames)


def _sample(
    frames: Iterable[tuple[float, av.VideoFrame]], start_s: float, end_s: float | None
) -> Iterator[av.VideoFrame]:
    """Yields a few frames a second, with the window's first and its last."""
    due_s = start_s
    last_s, last, is_last_used = -math.inf, None, False
    for at_s, frame in frames:
        if frame.is_corrupt:
            raise Unreadable("The video is damaged.")
        if due_s == start_s and at_s > start_s + _INTERVAL_S:
            # At a low or variable rate, the window opens on an earlier frame.
            if last is not None:
                yield last
            elif at_s > start_s + _END_MARGIN_S:
                raise Unreadable(f"The video has no frame at {start_s:g} s.")
        if end_s is not None and at_s >= end_s:
            break
        last_s, last, is_last_used = at_s, frame, at_s >= due_s
        if is_last_used:
            due_s = at_s + _INTERVAL_S
            yield frame
    else:
        shown_s = float((last.duration or 0) * (last.time_base or 0)) if last else 0
        if last_s + shown_s + _END_MARGIN_S < (end_s or start_s):
            raise Unreadable("The video ends before the window does.")
    if last is not None and not is_last_used:
        yield last


def _small(frame: av.VideoFrame, scaler: VideoReformatter) -> Picture:
    scale = math.sqrt(PICTURE_PIXELS / (frame.width * frame.height))
    width, height = (max(1, round(side * scale)) for side in (frame.width, frame.height))
    small = scaler.reformat(frame, width, height, "yuvj444p", interpolation="AREA", threads=1)
    return np.array(small.to_ndarray(), np.uint8)
