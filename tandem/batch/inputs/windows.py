"""Divides a video into windows of time, each of which gets its own caption."""

import math
from dataclasses import dataclass

# Clips are often a few frames over a round length. A remainder under this fraction of a step
# joins the last window, because it is not worth its own caption.
_SHORTEST_TAIL = 0.02


@dataclass(frozen=True, slots=True)
class Window:
    index: int
    count: int  # The number of windows in the video.
    start_s: float
    end_s: float


def windows_of(start_s: float, end_s: float, length_s: float, overlap_s: float) -> list[Window]:
    """The last window always ends at `end_s`, so it may be shorter or a little longer."""
    step_s = length_s - overlap_s
    beyond_first_s = end_s - start_s - length_s
    count = 1 + max(0, math.ceil(beyond_first_s / step_s - _SHORTEST_TAIL))
    starts_s = [round(start_s + index * step_s, 6) for index in range(count)]
    return [
        Window(index, count, at_s, end_s if index == count - 1 else round(at_s + length_s, 6))
        for index, at_s in enumerate(starts_s)
    ]
