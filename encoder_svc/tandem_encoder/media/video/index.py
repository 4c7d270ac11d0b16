"""Lists a video's frames from its packets. Headers often have wrong counts, rates and lengths."""

import math
from collections.abc import Iterator
from itertools import islice

import av
import numpy as np

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.timeline import Indices, Timeline
from tandem_encoder.media.types import SeekPlan, SeekPoint
from tandem_encoder.media.video.container import Container

# A value that the container does not give is NaN.
_PACKET = np.dtype(
    [(name, np.float64) for name in ("pts", "dts", "duration", "offset", "size")]
    + [(name, np.bool_) for name in ("key", "hidden", "partial")]
)
_CLOCK_JUMP_S = 10  # In a broadcast stream, a longer gap means that the clock has jumped.
_FALLBACK_FPS = 25
_ORDER_SAMPLE = 12  # Enough pictures to see a B-frame, if the stream has any.


class VideoIndex:
    def __init__(self, container: Container) -> None:
        self._container = container
        self._tick_s = float(container.stream.time_base or 1)
        self._packets = packets = _read_packets(container)
        self._visible = np.flatnonzero(~packets["hidden"])  # An edit list hides the others.
        # Decoding starts at a keyframe that a seek can find, or else at the very beginning.
        self._starts = np.union1d([0], np.flatnonzero(packets["key"] & (packets["offset"] >= 0)))
        self._uses_pts = self._has_usable_timestamps()
        if self._uses_pts and self._lost_display_order():  # This check reads self._uses_pts.
            self._uses_pts = False
        first_picture = next(self._play(), None)
        if first_picture is None:
            raise InvalidMedia("The video is damaged: none of its frames can be decoded.")
        self.first_picture = first_picture
        self._shown = self._packet_of_each_frame()
        self.timeline = self._timeline()

    def seek_plan(self, frame: int) -> SeekPlan:
        packet = self._shown[frame]
        start = int(np.searchsorted(self._starts, packet, side="right")) - 1
        pts = int(self._packets["pts"][packet]) if self._uses_pts else None
        # In an open GOP, a frame that is shown before its keyframe also needs the previous GOP.
        if pts is not None and start > 0 and pts < self._packets["pts"][self._starts[start]]:
            start -= 1
        keyframe, earlier_keyframe = self._seek_point(start), self._seek_point(max(start - 1, 0))
        needs_codec_probe = not (self._uses_pts and self._container.headers_suffice)
        return SeekPlan(keyframe, earlier_keyframe, pts, needs_codec_probe)

    def _seek_point(self, start: int) -> SeekPoint:
        number = self._starts[start]
        packet = self._packets[number]
        clock = "pts" if self._uses_pts or math.isnan(packet["dts"]) else "dts"
        timestamp = _int_or_none(packet[clock])
        return SeekPoint(
            offset=_int_or_none(packet["offset"]),
            size=int(packet["size"]),
            timestamp=timestamp if self._uses_pts or not self._container.is_stream else None,
            frames_before=int(np.searchsorted(self._visible, number)),
        )

    def _has_usable_timestamps(self) -> bool:
        """Whether each frame has a unique pts that is the same before and after a seek."""
        container, pts = self._container, self._packets["pts"]
        if np.isnan(pts).any() or (np.diff(np.sort(pts[self._visible])) == 0).any():
            return False
        if not container.stores_display_times:
            return not (container.is_stream or container.stream.codec_context.has_b_frames)
        steps_s = np.diff(self._packets["dts"]) * self._tick_s
        return not (container.is_stream and ((steps_s < 0) | (steps_s > _CLOCK_JUMP_S)).any())

    def _lost_display_order(self) -> bool:
        """Bad remuxing can write each pts in decoding order. Only decoding reveals that."""
        reordered = (np.diff(self._packets["pts"]) < 0).any()
        if reordered or not self._container.stream.codec_context.has_b_frames:
            return False
        opening = islice(self._play(), _ORDER_SAMPLE)
        return bool((np.diff([picture.pts or 0 for picture in opening]) < 0).any())

    def _play(self) -> Iterator[av.VideoFrame]:
        return self._container.decode(self._container.packets_from(self._seek_point(0)))

    def _packet_of_each_frame(self) -> Indices:
        if not self._uses_pts:
            return self._visible
        pts = self._packets["pts"]
        # Frames before the first decodable one refer to pictures that are not in the file.
        shown = self._visible[pts[self._visible] >= (self.first_picture.pts or 0)]
        return shown[np.argsort(pts[shown])]

    def _timeline(self) -> Timeline:
        container, packets = self._container, self._packets[self._shown]
        pts_ascend = container.stores_display_times and (np.diff(packets["pts"]) >= 0).all()
        steps_s = np.diff(packets["pts" if self._uses_pts or pts_ascend else "dts"]) * self._tick_s
        credible = (steps_s > 0) & (steps_s <= (_CLOCK_JUMP_S if container.is_stream else math.inf))
        if credible.any():
            typical_step_s = float(np.median(steps_s[credible]))
        else:
            typical_step_s = 1 / float(container.stream.guessed_rate or _FALLBACK_FPS)
        steps_s[~credible] = typical_step_s
        times_s = np.cumsum(np.append(0, steps_s))

        last_step_s = float(self._packets["duration"][self._shown.max()]) * self._tick_s
        # Some writers give every packet a duration of zero or one tick, whatever the frame rate.
        if not last_step_s > steps_s.min(initial=typical_step_s) / 2:
            last_step_s = typical_step_s
        duration_s = round(float(times_s[-1]) + last_step_s, 6)
        return Timeline(times_s, duration_s, np.flatnonzero(packets["key"]))


def _read_packets(container: Container) -> np.ndarray:
    """Reads from the first keyframe to the last whole frame. A capture can be cut anywhere."""
    rows = (
        (p.pts, p.dts, p.duration, p.pos, p.size, p.is_keyframe, p.is_discard, p.is_corrupt)
        for p in container.packets()
    )
    packets = np.fromiter(rows, _PACKET)
    if container.stops_mid_frame or packets["partial"][-1:].any():
        if not container.is_stream:
            raise InvalidMedia("The video is truncated: it ends in the middle of a frame.")
        packets = packets[:-1]
    if packets["hidden"].all():
        raise InvalidMedia("The video is empty or truncated: it has no frames.")
    return packets[packets["key"].argmax() :]


def _int_or_none(value: float) -> int | None:
    return None if math.isnan(value) else int(value)
