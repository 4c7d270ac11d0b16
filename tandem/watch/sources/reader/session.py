"""Reads one file or one connection, and gives the parent a clip for each window."""

import hashlib
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from tandem.watch.sources.reader import files, network
from tandem.watch.sources.reader.clips import write_clip
from tandem.watch.sources.reader.clock import Clock, LiveClock
from tandem.watch.sources.reader.cutter import Cut, Cutter
from tandem.watch.sources.reader.demux import Frame
from tandem.watch.sources.reader.messages import Ask, Clip, Ended, ReadError, Started, Task

# A longer pause is a gap. In a shorter one, the last frame stays.
_LIVE_PAUSE_S, _PLAYLIST_PAUSE_S, _FILE_PAUSE_S = 1.5, 0.5, 60
_PAUSE_FRAMES = 8
_LONGEST_PAUSE_S = 3600
_NO_FRAMES = "The source has no frames for this time."
_RARE_KEYFRAMES = "The keyframes are too far apart to cut a clip. Record with more of them."


def read(task: Task, clip_path: Path, ask: Ask) -> Ended:
    if task.kind == "url":
        frames = network.frames_from(task.location, ask)
    else:
        frames = files.frames_in(task.location, ask, may_grow=task.kind == "growing file")
    try:
        return Ended(end_s=_Session(task, clip_path, ask).run(frames))
    except ReadError as error:
        return Ended(str(error), error.cause)
    except OSError as error:
        return Ended(f"The file cannot be read: {error.strerror}.")
    except Exception as error:  # Its text could have a password in it.
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Ended(f"Reading has failed: {type(error).__name__} in {place.name}.")


class _Session:
    def __init__(self, task: Task, clip_path: Path, ask: Ask) -> None:
        self._task, self._clip_path, self._ask = task, clip_path, ask
        self._cutter: Cutter | None = None
        self._reason = _NO_FRAMES

    def run(self, frames: Iterator[Frame]) -> float:
        """Returns the time at which the frames end."""
        first = next((f for f in frames if f.packet.is_keyframe and all(f.track.size)), None)
        if first is None:
            raise ReadError("It has no keyframe that can be decoded.")
        track = first.track
        self._clock = LiveClock(first, self._task.origin) if track.is_live else Clock(first)
        # A recorder rewrites a file's header as it finishes, but never the first frame.
        self._version = hashlib.sha256(first.packet).hexdigest()[:16]
        self._start(first)
        end_s = first.time_s + first.duration_s
        try:
            for frame in frames:
                self._add(frame)
                end_s = max(end_s, frame.time_s + frame.duration_s)
        finally:
            self._finish()
        end_s = max(end_s, self._clock.latest_s + self._clock.frame_s)
        if self._reason == _RARE_KEYFRAMES:
            raise ReadError(_RARE_KEYFRAMES)
        if track.duration_s - end_s > max(2, _PAUSE_FRAMES * self._clock.frame_s):
            raise ReadError(f"Only {end_s:.1f} s of its {track.duration_s:.1f} s can be read.")
        return end_s

    def _add(self, frame: Frame) -> None:
        before_s = self._clock.latest_s
        self._clock.stamp(frame)
        if self._is_gap(frame, frame.time_s - before_s):
            self._finish()
        if self._cutter is None:
            if frame.packet.is_keyframe:
                self._start(frame)
            return
        self._give(self._cutter.add(frame))
        if self._cutter.is_full:
            if frame.track.is_live:  # Many cameras send a keyframe to a new connection.
                raise ReadError(_RARE_KEYFRAMES)
            self._finish()
            self._reason = _RARE_KEYFRAMES

    def _is_gap(self, frame: Frame, pause_s: float) -> bool:
        if not frame.packet.is_keyframe:  # This frame needs the earlier ones.
            return pause_s > _LONGEST_PAUSE_S
        limit_s = _PLAYLIST_PAUSE_S if frame.track.format_name == "hls" else _FILE_PAUSE_S
        limit_s = _LIVE_PAUSE_S if frame.track.is_live else limit_s
        return pause_s > limit_s and pause_s > _PAUSE_FRAMES * self._clock.frame_s

    def _start(self, frame: Frame) -> None:
        is_live = frame.track.is_live
        covered_s = self._ask(Started(frame.time_s, is_live, self._version, self._reason))
        if is_live and covered_s < frame.time_s:  # The wait was too short to be given as a gap.
            self._clock.shift(covered_s - frame.time_s)
            frame.time_s = covered_s
        self._cutter = Cutter(frame, covered_s, self._task.window_s, self._task.overlap_s)
        self._reason = _NO_FRAMES

    def _finish(self) -> None:
        cutter, self._cutter = self._cutter, None
        if cutter is not None:
            self._give(cutter.finish(self._clock.frame_s))

    def _give(self, cuts: Iterable[Cut]) -> None:
        for cut in cuts:
            try:
                suffix = write_clip(cut, self._clip_path)
            except OSError as error:
                self._cutter = None
                raise ReadError(f"A clip cannot be written: {error.strerror}.", "disk") from None
            self._ask(Clip(cut.start_s, cut.end_s, cut.frames[0].time_s, suffix))
