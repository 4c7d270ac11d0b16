"""Tells the log and the webhook when an alert begins and when it ends."""

import asyncio
import hashlib
import logging
import time
from typing import Any

from tandem.batch.errors import printable
from tandem.batch.questions.intervals import MAX_UNSEEN_S, AlertTracker, Interval
from tandem.watch.job import Watch
from tandem.watch.store.lines import Line
from tandem.watch.store.state import State

log = logging.getLogger(__name__)


class AlertEvents:
    """Call its methods inside one of the state's transactions."""

    def __init__(self, watch: Watch, state: State) -> None:
        self._watch, self._state = watch, state
        self.added = asyncio.Event()
        self._last_line_at = dict.fromkeys(state.streams_with_alerts(), time.monotonic())

    def add(self, line: Line) -> None:
        job, stream = self._watch.job, line["tandem"].get("stream", line["source"])
        if job.alert and "end_s" in line:
            tracker = AlertTracker(
                job.alert_threshold, job.caption_name, self._state.raised(stream)
            )
            for interval in tracker.add(line["source"], line):
                self._announce(interval, None if interval.reason else line.get("clip"))
            self._state.set_raised(stream, list(tracker.raised.values()))
            self._last_line_at.pop(stream, None)
            if tracker.raised:
                self._last_line_at[stream] = time.monotonic()

    def end(self, stream: str, reason: str) -> None:
        for interval in self._state.raised(stream):
            interval.reason = reason
            self._announce(interval)
        self._state.set_raised(stream, [])
        self._last_line_at.pop(stream, None)

    def end_idle(self) -> None:
        """Ends the alerts that no line will end: of a removed camera, or of a folder's last file.

        A recorder that starts at motion may write its next file hours later.
        """
        for stream, last_line_at in list(self._last_line_at.items()):
            if (late_s := time.monotonic() - last_line_at - MAX_UNSEEN_S) > 0:
                interval = self._state.raised(stream)[0]
                position = self._state.get(interval.end_source)
                # The next file may be as long as this one, and appear only when it is whole.
                if position and position.is_finished and late_s > position.end_s:
                    self.end(stream, "finished")
                elif interval.end_time and all(s.name != stream for s in self._watch.sources):
                    self.end(stream, "unseen")

    def end_at_stop(self) -> None:
        """An alert in the middle of a file stays raised, because the next run goes on there."""
        for stream in self._state.streams_with_alerts():
            interval = self._state.raised(stream)[0]
            position = self._state.get(interval.end_source)
            if interval.end_time or position is None or position.is_finished:
                self.end(stream, "stopped")

    def _announce(self, interval: Interval, clip: str | None = None) -> None:
        event = _event(interval) | ({"clip": clip} if clip else {})
        if interval.reason:
            at = interval.end_time or f"{interval.end_s:g} s"
            news = (
                f"{interval.end_source}: the alert {interval.name} ends at {at} ({interval.reason})"
            )
        else:
            at = interval.start_time or f"{interval.start_s:g} s"
            news = f"{interval.source}: the alert {interval.name} begins at {at}"
            news += f" (probability {interval.probability:.2f})"
        log.warning("%s", printable(news))
        if self._watch.webhook:
            self._state.add_undelivered(event)
            self.added.set()


def _event(interval: Interval) -> dict[str, Any]:
    identity = ascii((interval.name, interval.source, interval.start_s, interval.start_time))
    event = {
        "id": hashlib.sha256(identity.encode()).hexdigest()[:32],
        "event": "end" if interval.reason else "begin",
        "alert": interval.name,
        "source": interval.source,
        "start_s": interval.start_s,
        "end_s": interval.end_s,
        "start_time": interval.start_time,
        "end_time": interval.end_time,
        "probability": interval.probability,
        "caption": interval.caption,
    }
    if interval.end_source != interval.source:
        event["end_source"] = interval.end_source
    return event | ({"reason": interval.reason} if interval.reason else {})
