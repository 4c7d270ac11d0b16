"""Lists a video's frames from its packets, since headers lie about counts, rates and lengths."""

import math

import numpy as np

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.container import Container
from tandem_encoder.media.timeline import Floats, Indices, Timeline
from tandem_encoder.media.types import Route, SeekPoint

# A value that the container does not give is NaN.
_PACKET = np.dtype(
    [(name, np.float64) for name in ("pts", "dts", "duration", "offset", "size")]
    + [(name, np.bool_) for name in ("key", "hidden", "partial")]
)
_CLOCK_JUMP_S = 10  # In a broadcast stream, a longer gap is a splice and not a pause.
_FALLBACK_FPS = 25


class VideoIndex:
    def __init__(self, container: Container) -> None:
        self._by_offset = container.is_stream
        self._tick_s = float(container.stream.time_base or 1)
        self._packets = packets = _read_packets(container)
        self._frames_before = np.cumsum(~packets["hidden"]) - ~packets["hidden"]
        self._timed = self._has_true_timestamps(container)

        shown = np.flatnonzero(~packets["hidden"])
        if self._timed:
            # Frames shown before the first keyframe refer to pictures that were cut away.
            shown = shown[packets["pts"][shown] >= packets["pts"][0]]
            shown = shown[np.argsort(packets["pts"][shown])]
        if len(shown) == 0:
            raise InvalidMedia("The video has no frames to show.")
        self._shown: Indices = shown  # The packet of each frame.

        # Decoding starts at a keyframe that a seek can find, or else at the very beginning.
        findable = packets["key"] & ~np.isnan(packets["offset"])
        self._starts = np.union1d([0], np.flatnonzero(findable))
        self.timeline = self._timeline(container)

    def route(self, frame: int) -> Route:
        packet = self._shown[frame]
        start = int(np.searchsorted(self._starts, packet, side="right")) - 1
        pts = int(self._packets["pts"][packet]) if self._timed else None
        # In an open group, a frame shown before its keyframe also needs the group before.
        while pts is not None and self._packets["pts"][self._starts[start]] > pts:
            start -= 1
        return Route(self._seek_point(start), self._seek_point(max(start - 1, 0)), pts)

    def _seek_point(self, start: int) -> SeekPoint:
        number = self._starts[start]
        packet = self._packets[number]
        timestamp = packet["pts"] if self._timed or math.isnan(packet["dts"]) else packet["dts"]
        return SeekPoint(
            offset=_known(packet["offset"]),
            size=int(packet["size"]),
            timestamp=None if self._by_offset else _known(timestamp),
            frames_before=int(self._frames_before[number]),
        )

    def _has_true_timestamps(self, container: Container) -> bool:
        """Whether each packet's pts tells its frame from all others, and puts it in order."""
        pts = self._packets["pts"][~self._packets["hidden"]]
        if np.isnan(self._packets["pts"]).any() or len(np.unique(pts)) < len(pts):
            return False
        dts_steps_s = np.diff(self._packets["dts"]) * self._tick_s
        if self._by_offset and ((dts_steps_s < 0) | (dts_steps_s > _CLOCK_JUMP_S)).any():
            return False
        # AVI stores no display order, and careless remuxing loses it: pts then just count up.
        order_is_lost = container.format == "avi" or bool((np.diff(pts) > 0).all())
        return not (container.stream.codec_context.has_b_frames and order_is_lost)

    def _timeline(self, container: Container) -> Timeline:
        packets = self._packets[self._shown]
        in_order = (np.diff(packets["pts"]) >= 0).all() and container.format != "avi"
        clock: Floats = packets["pts"] if self._timed or in_order else packets["dts"]
        steps_s = np.diff(clock) * self._tick_s
        sound = (steps_s > 0) & (steps_s <= (_CLOCK_JUMP_S if self._by_offset else math.inf))
        declared_step_s = 1 / float(container.stream.guessed_rate or _FALLBACK_FPS)
        usual_step_s = float(np.median(steps_s[sound])) if sound.any() else declared_step_s
        times_s = np.cumsum(np.append(0, np.where(sound, steps_s, usual_step_s)))

        last_step_s = float(self._packets["duration"][self._shown.max()]) * self._tick_s
        # Some writers give every packet one tick, whatever the rate.
        if not last_step_s >= steps_s[sound].min(initial=usual_step_s) / 2:
            last_step_s = usual_step_s
        duration_s = round(float(times_s[-1]) + last_step_s, 6)
        return Timeline(times_s, duration_s, np.flatnonzero(packets["key"]))


def _read_packets(container: Container) -> np.ndarray:
    """From the first keyframe on: a recording can begin in the middle of a group."""
    rows = (
        (p.pts, p.dts, p.duration, p.pos, p.size, p.is_keyframe, p.is_discard, p.is_corrupt)
        for p in container.packets()
    )
    packets = np.fromiter(rows, _PACKET)
    if len(packets) == 0:
        raise InvalidMedia("The video is empty or truncated: it has no frames.")
    if packets["partial"][-1] and not container.is_stream:
        raise InvalidMedia("The video is truncated: it ends in the middle of a frame.")
    return packets[packets["key"].argmax() :]


def _known(value: float) -> int | None:
    return None if math.isnan(value) else int(value)
