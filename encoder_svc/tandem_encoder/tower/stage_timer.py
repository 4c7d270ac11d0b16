"""Times the stages of one Fetch, and reports each stage as a few trace spans."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal

from tandem_core.telemetry.tracing import TraceSpan

Stage = Literal["media_decode", "queue", "tower"]
Interval = tuple[float, float]

_MAX_SPANS = 12  # For each stage, however many frames the request has.
_MIN_SHOWN_S = 0.01  # Shorter waits, and shorter gaps between spans, are not shown.


class StageTimer:
    def __init__(self, busy_s: dict[str, float]) -> None:
        self._busy_s = busy_s  # Totals over all requests, for the metrics.
        self._intervals: defaultdict[Stage, list[Interval]] = defaultdict(list)

    def seconds(self, stage: Stage) -> float:
        intervals = self._intervals[stage]
        if stage == "tower":  # Several jobs of one Fetch can share a call.
            intervals = _merge_overlapping(intervals)
        return sum(end - start for start, end in intervals)

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            end, tower_calls = time.perf_counter(), self._intervals["tower"]
            if stage == "media_decode":  # Requests share tower calls, so the pipeline counts those.
                self._busy_s[stage] += end - start
            elif stage == "queue" and tower_calls:
                # Waiting for this request's own tower call does not count as time in the queue.
                start = max(start, tower_calls[-1][1])
            if stage != "queue" or end - start > _MIN_SHOWN_S:
                self._intervals[stage].append((start, end))

    @contextmanager
    def traced_under(self, parent: TraceSpan) -> Iterator[None]:
        try:
            yield
        finally:
            if parent.is_recording:
                self._add_spans(parent)

    def _add_spans(self, parent: TraceSpan) -> None:
        for stage, intervals in self._intervals.items():
            for run in _split_at_widest_gaps(_merge_overlapping(intervals)):
                busy = {"tandem.busy_s": sum(end - start for start, end in run)}
                parent.child(stage.replace("_", " "), busy, at=run[0][0]).end(at=run[-1][1])


def _merge_overlapping(intervals: Sequence[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _split_at_widest_gaps(intervals: Sequence[Interval]) -> list[Sequence[Interval]]:
    """Splits the intervals into at most _MAX_SPANS groups, at the widest gaps."""
    if not intervals:
        return []
    gaps = [(intervals[at][0] - intervals[at - 1][1], at) for at in range(1, len(intervals))]
    widest = sorted(gaps, reverse=True)[: _MAX_SPANS - 1]
    cuts = sorted(at for gap, at in widest if gap > _MIN_SHOWN_S)
    return [intervals[first:last] for first, last in pairwise([0, *cuts, len(intervals)])]
