"""Divides an unbroken run of frames into windows."""

from collections.abc import Iterator
from dataclasses import dataclass

from tandem.watch.sources.reader.demux import Frame

ROUNDING_S = 0.0005  # Matroska rounds timestamps to milliseconds.
# As in `batch`, a recording's remainder under this fraction of a step joins the last window.
_SHORTEST_TAIL = 0.02
# A clip must start at a keyframe. This limits the part of it that lies before the window.
_LONGEST_LEAD_BYTES = 64 << 20
_FRAME_OVERHEAD_BYTES = 2000
_UNORDERED_FORMATS = ("avi", "asf", "h264", "hevc")
_MARGIN_FRAMES = 8


@dataclass(frozen=True, slots=True)
class Cut:
    start_s: float
    end_s: float
    frames: list[Frame]  # In decoding order, from the keyframe before `start_s`.


class Cutter:
    def __init__(self, first: Frame, covered_s: float, window_s: float, overlap_s: float) -> None:
        """Earlier windows or gaps reach to `covered_s`."""
        is_live = first.track.is_live
        self._start_s = max(first.time_s, covered_s - (0 if is_live else overlap_s), 0)
        self._covered_s = max(covered_s, self._start_s)
        self._window_s, self._step_s = window_s, window_s - overlap_s
        self._tail_s = 0 if is_live else _SHORTEST_TAIL * self._step_s
        self._frames = [first]
        self._latest_s = first.time_s
        self._is_reordered = first.track.has_b_frames
        self._lead_bytes = 0
        # Without display times, only a few more frames make sure that the last B-frames are there.
        lacks_order = self._is_reordered and first.track.format_name in _UNORDERED_FORMATS
        self._margin_s = _MARGIN_FRAMES * first.duration_s if lacks_order else 0

    @property
    def is_full(self) -> bool:
        """Whether the last keyframe lies too far back to start another clip."""
        return self._lead_bytes > _LONGEST_LEAD_BYTES

    def add(self, frame: Frame) -> Iterator[Cut]:
        if frame.time_s <= self._start_s + ROUNDING_S:
            self._lead_bytes += _cost(frame)
            if frame.packet.is_keyframe:
                self._frames, self._lead_bytes = [], 0
        self._frames.append(frame)
        if frame.time_s < self._latest_s:
            self._is_reordered = True
            return
        # B-frames that are shown before this frame may still come.
        whole_to_s = self._latest_s if self._is_reordered else frame.time_s
        self._latest_s, whole_to_s = frame.time_s, whole_to_s - self._margin_s
        while self._start_s + self._window_s + self._tail_s <= whole_to_s + ROUNDING_S:
            yield self._cut(self._start_s + self._window_s)

    def finish(self, frame_s: float) -> Iterator[Cut]:
        """Gives the partial window. `frame_s` is the usual time between frames."""
        if self._frames[-1].packet.is_corrupt and len(self._frames) > 1:
            self._frames.pop()
        last = max(self._frames, key=lambda frame: frame.time_s)
        has_duration = not last.track.is_live and last.duration_s > frame_s / 2
        end_s = last.time_s + (last.duration_s if has_duration else frame_s)
        while self._start_s + self._window_s + self._tail_s + ROUNDING_S < end_s:
            yield self._cut(self._start_s + self._window_s)
        if end_s > self._covered_s + 2 * ROUNDING_S:
            yield self._cut(end_s)

    def _cut(self, end_s: float) -> Cut:
        frames = self._frames
        last_s = end_s + self._margin_s - ROUNDING_S
        needed = (n for n, frame in enumerate(frames) if frame.time_s < last_s)
        cut = Cut(round(self._start_s, 6), round(end_s, 6), frames[: max(needed, default=0) + 1])
        self._start_s, self._covered_s = cut.start_s + self._step_s, end_s
        lead = [n for n, frame in enumerate(frames) if frame.time_s <= self._start_s + ROUNDING_S]
        keyframe = max((n for n in lead if frames[n].packet.is_keyframe), default=0)
        self._lead_bytes = sum(_cost(frames[n]) for n in lead if n > keyframe)
        self._frames = frames[keyframe:]
        return cut


def _cost(frame: Frame) -> int:
    return frame.packet.size + _FRAME_OVERHEAD_BYTES
