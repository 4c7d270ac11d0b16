"""How far a camera or a file has been read. All its events are made here."""

from collections.abc import MutableMapping
from pathlib import Path

from tandem.watch.sources.reader.messages import Clip, Started
from tandem.watch.sources.types import Failed, Finished, Gap, Position, Window

Positions = MutableMapping[str, Position]

_ROUNDING_S = 0.001


class Progress:
    def __init__(self, name: str, stream: str, positions: Positions) -> None:
        self._name, self._stream, self._positions = name, stream, positions
        self._number = 1
        while f"{name} ({self._number + 1})" in positions:
            self._number += 1
        self.position = positions.get(self.source, Position(0))
        self.end_s = self.position.end_s
        self.version = self.position.version.partition(" ")[0]
        self.origin: float | None = None  # The Unix time of 0 s, in a live source.

    @property
    def source(self) -> str:
        return self._name if self._number == 1 else f"{self._name} ({self._number})"

    def start_anew(self) -> None:
        """Other content has taken the name. Its times start at zero, so it is another source."""
        if self.end_s:
            self._positions.setdefault(self.source, Position(self.end_s))
            self._number += 1
        self.position, self.end_s, self.version = Position(0), 0, ""

    def start_recording(self, started: Started) -> list[Gap]:
        if self.version and self.version != started.version:
            self.start_anew()
        self.version, self.origin = started.version, None
        has_gap = started.at_s > self.end_s + _ROUNDING_S
        return [self.gap(started.at_s, started.reason)] if has_gap else []

    def window(self, clip: Clip, path: Path) -> Window:
        times = clip.start_s, clip.end_s, self._time(clip.start_s)
        inside = max(round(clip.start_s - clip.keyframe_s, 6), 0)
        inside_end = round(inside + clip.end_s - clip.start_s, 6)
        self._advance(clip.end_s)
        return Window(self.source, self._stream, *times, path, inside, inside_end, self.version)

    def gap(self, end_s: float, reason: str) -> Gap:
        times = self.end_s, round(end_s, 6), self._time(self.end_s)
        self._advance(times[1])
        return Gap(self.source, self._stream, *times, reason, self.version)

    def end(self, error: str, stamp: str = "") -> Failed | Finished:
        """`stamp` changes if the file does. It lets a later run skip the file without reading."""
        version = f"{self.version} {stamp}".rstrip()
        self.position = self._positions[self.source] = Position(self.end_s, True, version)
        if error:
            return Failed(self.source, self._stream, self.end_s, error, version)
        return Finished(self.source, self._stream, self.end_s, version)

    def is_finished(self, stamp: str = "") -> bool:
        known = self.position.version.partition(" ")[2]
        return self.position.is_finished and known in ("", stamp)

    def _advance(self, end_s: float) -> None:
        self.end_s = end_s
        self.position = self._positions[self.source] = Position(end_s, False, self.version)

    def _time(self, at_s: float) -> float | None:
        return None if self.origin is None else self.origin + at_s
