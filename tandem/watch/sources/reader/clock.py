"""Turns timestamps, which can jump, drift or be missing, into a source's own time."""

import math
import statistics
from collections import deque
from itertools import pairwise

from tandem.watch.sources.reader.demux import Frame
from tandem.watch.sources.reader.messages import ReadError

_REORDERED_FRAMES = 16
_JUMP_S = 10  # As in the encoder, so that a file has the same times in `batch`.
_INDEXED_FORMATS = ("mov", "matroska", "avi", "flv", "asf", "nut", "ogg", "mxf")
_PERIOD_S = 5
_CORRECTION_S = 30  # A live source's error is corrected over about this long.
_JITTER_S = 0.05
_LARGEST_ERROR_S = 60


class Clock:
    """A recording starts at zero. After a jump, its times go on as if there were none."""

    def __init__(self, first: Frame) -> None:
        self.latest_s = 0.0
        if first.packet.is_discard and first.pts_s is not None:  # An edit list hides the start.
            self.latest_s = first.pts_s - first.track.start_s
        self._latest_pts_s = first.pts_s
        self._scale = 1.0
        self._recent_s = deque([self.latest_s], maxlen=2 * _REORDERED_FRAMES)
        self._nominal_s = first.duration_s
        first.time_s = self.latest_s

    @property
    def frame_s(self) -> float:
        """The usual time from one frame to the next."""
        steps_s = [b - a for a, b in pairwise(sorted(self._recent_s)) if b > a]
        return statistics.median_low(steps_s) if steps_s else self._nominal_s

    def shift(self, by_s: float) -> None:
        self.latest_s += by_s
        self._recent_s = deque((at_s + by_s for at_s in self._recent_s), self._recent_s.maxlen)

    def stamp(self, frame: Frame) -> None:
        if frame.pts_s is None or self._latest_pts_s is None:
            step_s = frame.duration_s
        else:
            step_s = frame.pts_s - self._latest_pts_s
            if self._is_jump_back(frame, step_s) or self._is_jump_ahead(frame, step_s):
                step_s = self.frame_s
        frame.time_s = self.latest_s + step_s * self._scale
        self._recent_s.append(frame.time_s)
        if step_s > 0:
            self.latest_s, self._latest_pts_s = frame.time_s, frame.pts_s

    def _is_jump_back(self, frame: Frame, step_s: float) -> bool:
        """B-frames go back a little, but a keyframe never does."""
        if frame.packet.is_keyframe or step_s == 0:
            return step_s <= 0
        return step_s < -0.5 and step_s < -_REORDERED_FRAMES * self.frame_s

    def _is_jump_ahead(self, frame: Frame, step_s: float) -> bool:
        if frame.track.format_name == "hls":  # If it fits in the playlist, a segment is missing.
            return step_s > 1 and self.latest_s + step_s > frame.track.duration_s + 1
        return step_s > _JUMP_S and frame.track.format_name not in _INDEXED_FORMATS


class LiveClock(Clock):
    """Follows the wall clock. It corrects drift slowly, so that windows stay contiguous."""

    def __init__(self, first: Frame, origin: float) -> None:
        super().__init__(first)
        self.shift(first.arrival - origin - self.latest_s)
        first.time_s = self.latest_s
        self._origin, self._period_start = origin, first.arrival
        # The network only adds delay, so the least delay in a period is the clock's own error.
        self._error_s, self._least_s, self._least_before_s = 0.0, math.inf, math.inf

    def stamp(self, frame: Frame) -> None:
        if abs(frame.arrival - self._period_start) >= _PERIOD_S and self._least_s < math.inf:
            self._error_s = min(self._least_s, self._least_before_s)
            if abs(self._error_s) > _LARGEST_ERROR_S:
                raise ReadError("The stream's time is far from this machine's time.")
            beyond_s = math.copysign(max(abs(self._error_s) - _JITTER_S, 0), self._error_s)
            self._scale = max(1 + beyond_s / _CORRECTION_S, 0.1)
            self._least_before_s, self._least_s = self._least_s, math.inf
            self._period_start = frame.arrival
        super().stamp(frame)
        self._least_s = min(self._least_s, frame.arrival - self._origin - self.latest_s)

    def _is_jump_ahead(self, frame: Frame, step_s: float) -> bool:
        """After a real pause, the wall clock has advanced too."""
        passed_s = frame.arrival - self._origin - self._error_s - self.latest_s
        frames = _REORDERED_FRAMES if frame.track.has_b_frames else 2
        return step_s > max(passed_s, 0) + 1 and step_s > frames * self.frame_s
