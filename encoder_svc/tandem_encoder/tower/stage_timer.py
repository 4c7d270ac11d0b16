"""When a fetch was in which stage, drawn as a few spans however many frames it has."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from tandem_core.telemetry.tracing import TraceSpan

Stage = Literal["media_decode", "queue", "tower"]
Interval = tuple[float, float]

_MOST_SPANS = 12  # Of each stage.
_WORTH_SHOWING_S = 0.01  # For a wait, or for a gap between two turns.


class Stages:
    def __init__(self) -> None:
        self._intervals: defaultdict[Stage, list[Interval]] = defaultdict(list)

    def seconds(self, stage: Stage) -> float:
        return sum(end - start for start, end in self._intervals[stage])

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            end, own_turns = time.perf_counter(), self._intervals["tower"]
            if stage == "queue" and own_turns:
                start = max(start, own_turns[-1][1])  # Waiting for itself is no queue.
            if stage != "queue" or end - start > _WORTH_SHOWING_S:
                self._intervals[stage].append((start, end))

    @contextmanager
    def drawn_under(self, parent: TraceSpan) -> Iterator[None]:
        try:
            yield
        finally:
            if parent.is_recording:
                self._draw(parent)

    def _draw(self, parent: TraceSpan) -> None:
        for stage, intervals in self._intervals.items():
            for run in _runs(_united(intervals)):
                busy = {"tandem.busy_s": sum(end - start for start, end in run)}
                parent.child(stage.replace("_", " "), busy, at=run[0][0]).end(at=run[-1][1])


def _united(intervals: Sequence[Interval]) -> list[Interval]:
    united: list[Interval] = []
    for start, end in sorted(intervals):
        if united and start <= united[-1][1]:
            united[-1] = united[-1][0], max(end, united[-1][1])
        else:
            united.append((start, end))
    return united


def _runs(intervals: Sequence[Interval]) -> list[Sequence[Interval]]:
    """Cut at the widest gaps."""
    gaps = [(intervals[at][0] - intervals[at - 1][1], at) for at in range(1, len(intervals))]
    widest = sorted(gaps, reverse=True)[: _MOST_SPANS - 1]
    cuts = sorted(at for gap, at in widest if gap > _WORTH_SHOWING_S)
    bounds = zip([0, *cuts], [*cuts, len(intervals)], strict=True)
    return [intervals[first:last] for first, last in bounds if intervals]
