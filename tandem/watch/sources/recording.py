"""Follows one local file, until it has stopped growing."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path

from tandem.watch.sources.process import Reader, pause
from tandem.watch.sources.progress import Positions, Progress
from tandem.watch.sources.reader.messages import Alive, AtEnd, Clip, Ended, Started, Task
from tandem.watch.sources.reader.mp4 import layout_of
from tandem.watch.sources.types import Event, Notice, Plan

# Recorders write in blocks, so a file can rest for several seconds and then grow again.
_QUIET_S = 15
# FFmpeg writes a short header and then whole blocks. A quiet scene can take minutes to fill one.
_BLOCK_BYTES, _HEADER_BYTES = 256 << 10, 256
_QUIET_IN_BLOCK_S = 300
_QUIET_AFTER_NEXT_S = 2  # Once the recorder has begun the next file.
_DISK_RETRY_S = 10
_SLACK_S = 2  # A file that ends earlier than this before its last window has been replaced.
_CLIPS_AFTER_STOP = 3  # A growing file whose end is further away is not read to its end.
_UNREADABLE = "unreadable"


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


class Recording:
    def __init__(
        self,
        path: str,
        plan: Plan,
        positions: Positions,
        stop: asyncio.Event,
        has_next: Callable[[], bool] = lambda: False,
    ) -> None:
        self._path, self._plan, self._stop, self._has_next = path, plan, stop, has_next
        self._progress = Progress(path, str(Path(path).parent), positions)
        self._stamp, self._changed_at = _UNREADABLE, -math.inf
        self.has_grown = self._ends_with_block = False

    async def is_settled(self) -> bool:
        """Whether the file is a whole MP4, or has not changed for a while."""
        try:
            status, is_whole = await asyncio.to_thread(self._look)
        except OSError:
            pass  # The reader reports it.
        else:
            if stamp_of(status) != self._stamp:
                # A file server's clock can be wrong, so only the first look trusts it.
                self.has_grown = self._stamp != _UNREADABLE
                age_s = 0 if self.has_grown else max(time.time() - status.st_mtime, 0)
                self._stamp, self._changed_at = stamp_of(status), time.monotonic() - age_s
                self._ends_with_block = status.st_size % _BLOCK_BYTES < _HEADER_BYTES
            if is_whole:
                return True
        quiet_s = _QUIET_IN_BLOCK_S if self._ends_with_block else _QUIET_S
        quiet_s = _QUIET_AFTER_NEXT_S if self._has_next() else quiet_s
        return time.monotonic() - self._changed_at >= quiet_s

    def _look(self) -> tuple[os.stat_result, bool]:
        with Path(self._path).open("rb", buffering=0) as file:
            return os.fstat(file.fileno()), layout_of(file) == "whole"

    async def events(self, reader: Reader) -> AsyncGenerator[Event, None]:
        progress = self._progress
        while not self._stop.is_set():
            is_settled = await self.is_settled()
            is_gone = self._stamp == _UNREADABLE and progress.position.is_finished
            if is_gone or progress.is_finished(self._stamp):
                return
            self._ended: Ended | None = None
            before_s = progress.end_s
            async with aclosing(self._read(reader, is_settled)) as events:
                async for event in events:
                    yield event
            if (ended := self._ended) is None or self._stop.is_set():
                return
            is_shorter = not ended.error and ended.end_s + _SLACK_S < min(before_s, progress.end_s)
            if ended.cause == "replaced" or is_shorter:
                yield progress.end("", "replaced")
                progress.start_anew()
            elif ended.cause == "disk":
                yield Notice(progress.source, f"{ended.error} Trying again.")
                await pause(self._stop, _DISK_RETRY_S)
            else:  # The loop reads on if the file has changed meanwhile.
                yield progress.end(ended.error, self._stamp)

    async def _read(self, reader: Reader, is_settled: bool) -> AsyncGenerator[Event, None]:
        plan, progress = self._plan, self._progress
        sizes = plan.window_s, plan.overlap_s
        await reader.start(Task(self._path, "file" if is_settled else "growing file", *sizes, 0))
        is_at_end, clips_left = False, 0 if is_settled else _CLIPS_AFTER_STOP
        while True:
            message = await reader.receive()
            # Only at the file's end is a window partial. Elsewhere, the next run reads it whole.
            if self._stop.is_set() and not is_at_end and isinstance(message, Clip | Alive):
                if not clips_left:
                    return
                clips_left -= 1
            match message:
                case Alive():
                    reader.reply(True)
                case AtEnd():
                    stamp = self._stamp
                    is_at_end = await self.is_settled() or self._stop.is_set()
                    is_at_end &= stamp == self._stamp or self._stop.is_set()
                    reader.reply(not is_at_end)
                case Started():
                    gaps = progress.start_recording(message)
                    reader.reply(progress.end_s)
                    for gap in gaps:
                        yield gap
                case Clip():
                    yield progress.window(message, reader.take(message))
                case Ended():
                    self._ended = message
                    return
