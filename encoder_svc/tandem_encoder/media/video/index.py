"""Lists a video's frames from its packets. Headers often have wrong counts, rates and lengths."""

import math
from collections.abc import Iterator
from itertools import islice

import av
import numpy as np
from numpy.typing import NDArray

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.timeline import Indices, Timeline
from tandem_encoder.media.types import SeekPlan, SeekPoint
from tandem_encoder.media.video.clock import CLOCK_JUMP_S, steps_between
from tandem_encoder.media.video.container import Container

_FALLBACK_FPS = 25
_ORDER_SAMPLE = 12  # Enough pictures to see a B-frame, if the stream has any.
_REORDERED_FRAMES = 4  # Encoders seldom move a frame further than this from its display order.


class VideoIndex:
    def __init__(self, container: Container, packets: np.ndarray) -> None:
        self.container = container
        self.warnings: list[str] = []
        self.packets = packets
        self._tick_s = float(container.stream.time_base or 1)
        self._visible = np.flatnonzero(~packets["hidden"])  # An edit list hides the others.
        # Decoding starts at a keyframe that a seek can find, or else at the very beginning.
        self._starts = np.union1d([0], np.flatnonzero(packets["key"] & (packets["offset"] >= 0)))
        self._has_bad_opening = bool(packets["invalid"][0])
        self._uses_pts = self._has_usable_timestamps()
        if self._uses_pts and self._lost_display_order():  # This check reads self._uses_pts.
            self._uses_pts = False
        first_picture = next(self._play(), None)
        if first_picture is None:
            raise InvalidMedia("The video is damaged: none of its frames can be decoded.")
        self.first_picture = first_picture
        is_reordered = container.stream.codec_context.has_b_frames and not self._uses_pts
        self._reach = (
            _REORDERED_FRAMES if is_reordered else 0
        )  # From a frame's number to its packet.
        self.shown = self._packet_of_each_frame()
        self.timeline = self._timeline()

    @property
    def shows_damage(self) -> bool:
        flawed = self.packets["invalid"] | self.packets["partial"]
        return self._has_bad_opening or bool(flawed.any())

    def seek_plan(self, frame: int, is_verified: bool) -> SeekPlan:
        packet = self.shown[frame]
        start = int(self._last_of(self._starts, packet))
        return SeekPlan(
            keyframe=self.seek_point(self._starts[start]),
            earlier_keyframe=self.seek_point(self._starts[max(start - 1, 0)]),
            pts=int(self.packets["pts"][packet]) if self._uses_pts else None,
            needs_codec_probe=not (self._uses_pts and self.container.headers_suffice),
            track=self.container.choice.index,
            is_verified=is_verified,
        )

    def seek_point(self, number: int) -> SeekPoint:
        packet = self.packets[number]
        clock = "pts" if self._uses_pts or math.isnan(packet["dts"]) else "dts"
        timestamp = _int_or_none(packet[clock])
        return SeekPoint(
            offset=_int_or_none(packet["offset"]),
            size=int(packet["size"]),
            timestamp=timestamp if self._uses_pts or not self.container.is_stream else None,
            frames_before=int(np.searchsorted(self._visible, number)),
        )

    def first_packets_decoded(self) -> Indices:
        """For each frame, the packet at which the decoder starts."""
        starts = self._last_of(self._starts, self.shown)
        packets: Indices = self._starts[starts if self._uses_pts else np.maximum(starts - 1, 0)]
        return packets

    def packets_used(self) -> tuple[Indices, Indices]:
        """For each frame, the first and the last packet that its picture can depend on."""
        keyframes = np.union1d([0], np.flatnonzero(self.packets["key"]))
        first = keyframes[self._last_of(keyframes, np.maximum(self.shown - self._reach, 0))]
        return first, np.minimum(self.shown + self._reach, len(self.packets) - 1)

    def leading_frames(self) -> NDArray[np.bool_]:
        """Which frames are decoded after a keyframe, and shown before it."""
        first, _ = self.packets_used()
        keyframes_so_far = np.cumsum(self.packets["key"])
        is_leading: NDArray[np.bool_] = keyframes_so_far[self.shown] > keyframes_so_far[first]
        return is_leading & self._uses_pts

    def _last_of(self, keyframes: Indices, packets: Indices) -> Indices:
        """For each packet, the position in `keyframes` of the last one that it can start from."""
        found = np.searchsorted(keyframes, packets, side="right") - 1
        if not self._uses_pts:
            return found
        # In an open GOP, a frame that is shown before its keyframe also needs the previous GOP.
        pts = self.packets["pts"]
        earlier: Indices = np.maximum(found - (pts[packets] < pts[keyframes[found]]), 0)
        return earlier

    def _has_usable_timestamps(self) -> bool:
        """Whether each frame has a unique pts that is the same before and after a seek."""
        container, pts = self.container, self.packets["pts"]
        if np.isnan(pts).any() or (np.diff(np.sort(pts[self._visible])) == 0).any():
            return False
        if not container.stores_display_times:
            is_reordered = container.stream.codec_context.has_b_frames or (np.diff(pts) < 0).any()
            return not (container.is_stream or is_reordered)
        steps_s = np.diff(self.packets["dts"]) * self._tick_s
        return not (container.is_stream and ((steps_s < 0) | (steps_s > CLOCK_JUMP_S)).any())

    def _lost_display_order(self) -> bool:
        """Bad remuxing can write each pts in decoding order. Only decoding reveals that."""
        reordered = (np.diff(self.packets["pts"]) < 0).any()
        if reordered or not self.container.stream.codec_context.has_b_frames:
            return False
        opening = islice(self._play(), _ORDER_SAMPLE)
        return bool((np.diff([picture.pts or 0 for picture in opening]) < 0).any())

    def _play(self) -> Iterator[av.VideoFrame]:
        def note_error(packet: object) -> None:
            self._has_bad_opening = True

        return self.container.decode(self.container.packets_from(self.seek_point(0)), note_error)

    def _packet_of_each_frame(self) -> Indices:
        if not self._uses_pts:
            return self._visible
        pts, first_pts = self.packets["pts"], self.first_picture.pts or 0
        if self.container.drops_bad_frames and self._visible[0] == 0 and first_pts > pts[0]:
            self._has_bad_opening = True
        # Frames before the first decodable one refer to pictures that are not in the file.
        # Frames that damage has spoilt stay, so that the later ones keep their times.
        start_pts = min(pts[0], first_pts) if self._has_bad_opening else first_pts
        shown = self._visible[pts[self._visible] >= start_pts]
        if not len(shown):
            raise InvalidMedia("The video is damaged: none of its frames can be decoded.")
        return shown[np.argsort(pts[shown])]

    def _timeline(self) -> Timeline:
        container, packets = self.container, self.packets[self.shown]
        pts_ascend = container.stores_display_times and (np.diff(packets["pts"]) >= 0).all()
        clock = packets["pts" if self._uses_pts or pts_ascend else "dts"]
        nominal_s = self._nominal_step_s()
        steps = steps_between(clock, self._tick_s, nominal_s, can_jump=container.is_stream)
        self.warnings += steps.warnings
        if not container.has_frame_rate:
            self.warnings.append(
                f"The stream has no frame times, so {1 / steps.typical_s:g} frames a second are "
                "assumed."
            )
        times_s = np.cumsum(np.append(0, steps.steps_s))

        last_step_s = float(self.packets["duration"][self.shown.max()]) * self._tick_s
        # Some writers give every packet a duration of zero or one tick, whatever the frame rate.
        if not last_step_s > steps.steps_s.min(initial=steps.typical_s) / 2:
            last_step_s = steps.typical_s
        duration_s = round(float(times_s[-1]) + last_step_s, 6)
        return Timeline(times_s, duration_s, np.flatnonzero(packets["key"]))

    def _nominal_step_s(self) -> float:
        # FFmpeg guesses the rate from timestamps, and is wrong if most packets have none.
        is_multiplex = self.container.is_stream and not self.container.is_bare
        if is_multiplex and (ticks := float(np.median(self.packets["duration"]))) > 1:
            return ticks * self._tick_s
        return 1 / float(self.container.stream.guessed_rate or _FALLBACK_FPS)


def _int_or_none(value: float) -> int | None:
    return None if math.isnan(value) else int(value)
