"""Turns result lines into the intervals during which an alert was raised.

An alert begins with the first window at or over the threshold, and ends before the first window
under it. It holds through still windows. Time that the model has not judged (offline, behind,
failed, or a null probability) does not end it, unless that time is longer than MAX_UNSEEN_S.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tandem.batch.questions.alerts import is_raised

MAX_UNSEEN_S = 60


@dataclass(slots=True)
class Interval:
    name: str
    source: str
    start_s: float
    start_time: str | None  # Only a live source has times of day.
    # The end is that of the last window that showed the alert.
    end_source: str  # In a recorder's folder, an alert can continue into a later file.
    end_s: float
    end_time: str | None
    probability: float  # The highest.
    caption: str | None  # Of the window with the highest probability.
    # Why it ended: "cleared" or "unseen". It is None if the alert holds in the last line.
    reason: str | None = None


class AlertTracker:
    """Takes the lines of one camera or recording, in the order of time."""

    def __init__(
        self, threshold: float, caption_name: str = "caption", raised: Iterable[Interval] = ()
    ) -> None:
        self._threshold, self._caption_name = threshold, caption_name
        self.raised = {interval.name: interval for interval in raised}

    def add(self, source: str, line: Mapping[str, Any]) -> list[Interval]:
        """Returns the intervals that end at this line, and then those that begin at it."""
        start_s, end_s = float(line["start_s"]), float(line["end_s"])
        alerts = {} if "error" in line else line.get("alerts") or {}
        changed = []
        for name, interval in list(self.raised.items()):
            is_held = line.get("skipped") == "still" and name not in alerts
            is_seen = is_held or alerts.get(name) is not None
            seen_until_s = interval.end_s if source == interval.end_source else 0
            if (start_s if is_seen else end_s) - seen_until_s > MAX_UNSEEN_S:
                interval.reason = "unseen"
            elif is_held or is_raised(alerts.get(name), self._threshold):
                interval.end_source, interval.end_s = source, end_s
                interval.end_time = line.get("end_time")
            elif is_seen:
                interval.reason = "cleared"
            if interval.reason:
                changed.append(self.raised.pop(name))
        for name, value in alerts.items():
            if not is_raised(value, self._threshold):
                continue
            caption = line.get(self._caption_name)
            if name not in self.raised:
                start = source, start_s, line.get("start_time")
                end = source, end_s, line.get("end_time")
                self.raised[name] = Interval(name, *start, *end, float(value), caption)
                changed.append(self.raised[name])
            elif float(value) > self.raised[name].probability:
                self.raised[name].probability, self.raised[name].caption = float(value), caption
        return changed


def intervals_of(
    source: str, lines: Iterable[Mapping[str, Any]], threshold: float, caption_name: str = "caption"
) -> Iterator[Interval]:
    """`lines` are of one source, in the order of time. An interval is given when it has ended."""
    tracker = AlertTracker(threshold, caption_name)
    for line in lines:
        if line.get("start_s") is not None and line.get("end_s") is not None:
            yield from (interval for interval in tracker.add(source, line) if interval.reason)
    yield from tracker.raised.values()
