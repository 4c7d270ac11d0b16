"""Follows a URL. It connects again after a failure, and gives the time between as gaps."""

import asyncio
import math
import random
import re
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from tandem.watch.sources.process import Reader, pause
from tandem.watch.sources.progress import Positions, Progress
from tandem.watch.sources.reader.messages import HEARTBEAT_S, Alive, Clip, Ended, Started, Task
from tandem.watch.sources.types import Event, Gap, Notice, Plan, Source

_SHORTEST_GAP_S = 1  # A shorter wait joins the next window.
_OPENING_S = 2  # Frames are reported up to this long after they arrive, so gaps wait for them.
_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 10
_PASSWORD_RETRY_S = 60  # Cameras lock an account after a few quick failures.
_ADDRESS_RETRY_S = 5
_RECORDING_TRIES = 5
_CLOCK_SET_BACK_S = 30
# The versions of a URL that is no recording. One that has never answered may still be one.
_LIVE, _UNKNOWN = "live", "unknown"
# Such a URL gets no gap until it has answered or failed.
_MAY_BE_RECORDING = re.compile(r"m3u8|\.(mp4|mov|mkv|webm|ts)\b", re.IGNORECASE)
_NO_KEYFRAME = "No keyframe has arrived yet."


class Camera:
    def __init__(self, source: Source, plan: Plan, positions: Positions, stop: asyncio.Event):
        self._source, self._plan, self._stop = source, plan, stop
        self._progress = Progress(source.name, source.name, positions)
        self._origin = plan.origin
        self._began_s = self._now_s()
        self._reason, self._reported = _NO_KEYFRAME, ""
        self._has_frames = self._has_worked = False
        self._failures = 0
        self._ended = Ended()
        if source.location.startswith("rtsp"):
            self._progress.version = _LIVE
        elif not _MAY_BE_RECORDING.search(source.name):
            self._progress.version = self._progress.version or _UNKNOWN

    async def events(self) -> AsyncGenerator[Event, None]:
        progress = self._progress
        if progress.is_finished():
            return
        async with Reader(self._plan.clips, self._stop) as reader:
            while not self._stop.is_set():
                async with aclosing(self._connection(reader)) as events:
                    async for event in events:
                        yield event
                await reader.kill()  # Nothing else ends a connection that hangs.
                if self._stop.is_set():
                    break
                error, self._failures = self._ended.error, self._failures + 1
                progress.version = progress.version or _UNKNOWN
                if not self._has_gaps and (not error or self._failures >= _RECORDING_TRIES):
                    yield progress.end(error)
                    return
                if error != self._reported:
                    yield Notice(progress.source, f"{error} Trying again.")
                self._reason = self._reported = error
                retry_at = time.monotonic() + self._retry_s()
                while (left_s := retry_at - time.monotonic()) > 0 and not self._stop.is_set():
                    for gap in self._due_gaps():
                        yield gap
                    await pause(self._stop, min(left_s, HEARTBEAT_S))
        if not self._has_frames:
            for gap in self._gaps_to(self._now_s()):
                yield gap

    async def _connection(self, reader: Reader) -> AsyncGenerator[Event, None]:
        plan, progress = self._plan, self._progress
        if self._has_gaps and progress.end_s > self._now_s() + _CLOCK_SET_BACK_S:
            self._origin = time.time() - progress.end_s  # Times cannot go back with the clock.
        location = self._source.location
        await reader.start(Task(location, "url", plan.window_s, plan.overlap_s, self._origin))
        while True:
            events: list[Event] = []
            match message := await reader.receive():
                case Alive():
                    if self._stop.is_set() and not self._has_gaps:
                        return  # The next run reads the recording's window whole.
                    reader.reply(not self._stop.is_set())
                case Started(is_live=False) if progress.version == _LIVE:
                    self._ended = Ended("The stream has ended.")  # Its playlist is now finished.
                    return
                case Started():
                    events += self._start(message)
                    reader.reply(progress.end_s)
                case Clip():
                    if self._stop.is_set() and not self._has_gaps:
                        return
                    if message.end_s - message.start_s > plan.window_s / 2:
                        self._failures = 0
                    yield progress.window(message, reader.take(message))
                    if self._reported:
                        self._reported = ""
                        yield Notice(progress.source, "Frames are arriving again.")
                case Ended():
                    self._ended = message
                    self._has_frames &= self._stop.is_set()
                    return
            for event in events if self._has_frames else self._due_gaps():
                yield event

    def _start(self, started: Started) -> list[Gap]:
        progress = self._progress
        if self._has_frames:
            self._reason = started.reason
        self._has_frames = self._has_worked = True
        if not started.is_live:
            return progress.start_recording(started)
        progress.version = _LIVE
        return list(self._gaps_to(started.at_s))

    @property
    def _has_gaps(self) -> bool:
        """A recording loses nothing in an outage."""
        return self._progress.version in (_LIVE, _UNKNOWN)

    def _due_gaps(self) -> Iterator[Gap]:
        return self._gaps_to(self._now_s() - _OPENING_S, is_over=False)

    def _gaps_to(self, end_s: float, *, is_over: bool = True) -> Iterator[Gap]:
        if not self._has_gaps:
            return
        progress, window_s = self._progress, max(self._plan.window_s, _SHORTEST_GAP_S)
        progress.origin = self._origin
        began_s = min(self._began_s, end_s) if is_over else self._began_s
        if began_s - progress.end_s >= _SHORTEST_GAP_S:
            yield progress.gap(_whole_ms(began_s), "The command was not running.")
        while end_s - progress.end_s >= window_s:
            yield progress.gap(progress.end_s + window_s, self._reason)
        if is_over and end_s - progress.end_s >= _SHORTEST_GAP_S:
            yield progress.gap(_whole_ms(end_s), self._reason)

    def _retry_s(self) -> float:
        if self._ended.cause == "password":
            return _PASSWORD_RETRY_S
        wait_s = min(_FIRST_RETRY_S * 1.5 ** min(self._failures - 1, 20), _LAST_RETRY_S)
        # A server that has restarted also gives 404, until its camera is back.
        if self._ended.cause == "address" and not self._has_worked:
            wait_s = max(3 * wait_s, _ADDRESS_RETRY_S)
        return float(wait_s * random.uniform(0.8, 1))

    def _now_s(self) -> float:
        return time.time() - self._origin


def _whole_ms(seconds: float) -> float:
    return math.floor(seconds * 1000) / 1000
