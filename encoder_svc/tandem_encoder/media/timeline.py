"""When each frame of a video or an animation is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tandem_core.errors import InvalidRequest

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# Matroska rounds timestamps to milliseconds. A frame that is late by this much counts as on time.
ROUNDING_S = 0.00049


@dataclass(frozen=True, slots=True)
class Timeline:
    times_s: Floats  # Ascending from zero.
    duration_s: float
    keyframes: Indices

    @classmethod
    def from_delays(cls, delays_s: Sequence[float]) -> Self:
        edges_s = np.cumsum([0.0, *delays_s])
        return cls(edges_s[:-1], round(float(edges_s[-1]), 9), np.arange(len(delays_s)))

    def time_s(self, frame: int) -> float:
        return round(float(self.times_s[frame]), 6)

    def frames_at(self, times_s: Floats) -> Indices:
        return np.searchsorted(self.times_s, times_s + ROUNDING_S, side="right") - 1

    def nearest(self, candidates: Indices, frames: Indices) -> Indices:
        """For each frame, the position in `candidates` of the one that is nearest in time."""
        halfway_s = (self.times_s[candidates[:-1]] + self.times_s[candidates[1:]]) / 2
        return np.searchsorted(halfway_s, self.times_s[frames])

    def window(self, start_s: float | None, end_s: float | None) -> "Window":
        start_s = start_s or 0.0
        if start_s and start_s >= self.duration_s:
            raise InvalidRequest(
                f"start_s is {start_s:g}, but the video is only {self.duration_s:g} s long.",
                param="start_s",
            )
        first = int(self.frames_at(np.array([start_s]))[0]) if start_s else 0
        if end_s is None or end_s >= self.duration_s:
            return Window(self, start_s, self.duration_s, np.arange(first, len(self.times_s)))
        stop = int(np.searchsorted(self.times_s, end_s - ROUNDING_S))
        return Window(self, start_s, end_s, np.arange(first, max(stop, first + 1)))


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a timeline from start_s to end_s."""

    timeline: Timeline
    start_s: float
    end_s: float
    frames: Indices  # Every frame that is shown during the window. Never empty.

    @property
    def keyframes(self) -> Indices:
        return np.intersect1d(self.timeline.keyframes, self.frames, assume_unique=True)

    @property
    def edges_s(self) -> Floats:
        """Frame `frames[i]` is shown from edge `i` to edge `i + 1`."""
        changes_s = self.timeline.times_s[self.frames[1:]] - ROUNDING_S
        return np.concatenate([[self.start_s], changes_s, [self.end_s]])

    def evenly(self, count: int) -> Indices:
        """The frame shown at the middle of each of `count` equal intervals."""
        if count >= len(self.frames):
            return self.frames
        middles_s = self.start_s + middles(count) * (self.end_s - self.start_s)
        return take_distinct(self.frames, self.timeline.frames_at(middles_s) - self.frames[0])


def middles(count: int) -> Floats:
    """The midpoints of `count` equal parts of [0, 1]."""
    return (np.arange(count, dtype=np.float64) + 0.5) / count


def take_distinct(candidates: Indices, indices: Indices) -> Indices:
    """Returns `candidates[indices]` for sorted indices. A repeat moves to an unused neighbour."""
    order = np.arange(len(indices))
    skipped = np.maximum.accumulate(indices - order).clip(0, len(candidates) - len(indices))
    distinct: Indices = order + skipped
    return candidates[distinct]
