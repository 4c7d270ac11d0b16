"""Follows a folder that a recorder fills. The files of each directory are read in order."""

import asyncio
import os
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from tandem.batch.errors import printable
from tandem.batch.inputs.folder import is_hidden
from tandem.watch.sources.process import Reader, pause
from tandem.watch.sources.progress import Positions, Progress
from tandem.watch.sources.recording import Recording, stamp_of
from tandem.watch.sources.types import Event, Notice, Plan, Window

_VIDEO = re.compile(
    r"\.(mp4|m4v|mov|3gp|mkv|webm|ts|m2ts|mts|mpe?g|ps|flv|avi|asf|wmv|nut|ogv|mxf|dav|h?26[45]|hevc"
    r"|mjpe?g)\Z",
    re.IGNORECASE,
)
# A recorder renames such a file when it is whole, and it would then be read twice.
_TEMPORARY = re.compile(r"^\.|[._-](te?mp|partial)\.\w+\Z|\.part\.\w+\Z", re.IGNORECASE)
_POLL_S = 0.5
_FILES_AT_A_TIME = 1000  # Other sources run in between.
_LISTING_SHARE = 0.02  # Of one core. A large folder is listed less often.


class Folder:
    def __init__(self, path: str, plan: Plan, positions: Positions, stop: asyncio.Event) -> None:
        self._path, self._plan, self._positions, self._stop = path, plan, positions, stop
        self._stamps: dict[str, str] = {}
        self._errors: set[str] = set()
        self._waiting: dict[str, set[str]] = {}  # By directory, while a task works on it.
        # Finished files share one process. Only a growing file has its own.
        self._reader, self._turn = Reader(plan.clips, stop), asyncio.Lock()
        self._offers: asyncio.Queue[tuple[Event, asyncio.Event] | None] = asyncio.Queue()

    async def events(self) -> AsyncGenerator[Event, None]:
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self._offers.put_nowait(None))
        try:
            while offer := await self._offers.get():
                yield offer[0]
                offer[1].set()
            await work
        finally:
            work.cancel()
            await asyncio.wait([work])
            while not self._offers.empty():
                if (offer := self._offers.get_nowait()) and isinstance(offer[0], Window):
                    offer[0].clip.unlink(missing_ok=True)

    async def _work(self) -> None:
        async with self._reader, asyncio.TaskGroup() as tasks:
            is_first = True
            while not self._stop.is_set():
                changed, errors, cost_s = await asyncio.to_thread(self._list)
                if is_first and not (changed or errors):
                    await self._offer(Notice(self._path, "It has no video yet. Waiting for one."))
                is_first = False
                for error in sorted(errors - self._errors):
                    await self._offer(Notice(self._path, error))
                self._errors, unread = errors, []
                for number, path in enumerate(changed):
                    if number % _FILES_AT_A_TIME == 0:
                        await asyncio.sleep(0)
                    if Progress(path, "", self._positions).is_finished(self._stamps[path]):
                        continue
                    unread.append(path)
                for path in unread:
                    if (directory := str(Path(path).parent)) not in self._waiting:
                        self._waiting[directory] = set()
                        tasks.create_task(self._follow(directory))
                    self._waiting[directory].add(path)
                await pause(self._stop, max(_POLL_S, cost_s / _LISTING_SHARE))

    def _list(self) -> tuple[list[str], set[str], float]:
        """Returns the new and changed files in order, the errors, and the CPU time that it took."""
        began_s = time.thread_time()
        stamps: dict[str, str] = {}
        errors, visited, directories = set(), set(), [self._path]
        while directories:
            try:
                status = Path(directory := directories.pop()).stat()
                if (status.st_dev, status.st_ino) not in visited:  # Links can form a loop.
                    visited.add((status.st_dev, status.st_ino))
                    directories += _scan(directory, stamps)
            except OSError as error:
                if directory == self._path or not isinstance(error, FileNotFoundError):
                    errors.add(f"Cannot list {printable(directory)}: {error.strerror}.")
        cost_s = time.thread_time() - began_s
        changed = [path for path, stamp in stamps.items() if self._stamps.get(path) != stamp]
        self._stamps = stamps
        return sorted(changed, key=_order), errors, cost_s

    async def _follow(self, directory: str) -> None:
        waiting = self._waiting[directory]
        while waiting and not self._stop.is_set():
            # A directory keeps its turn only for these files, so a busy one cannot starve others.
            paths = sorted(waiting, key=_order, reverse=True)
            waiting.clear()
            while paths and not self._stop.is_set():
                async with self._turn:
                    while paths and not self._stop.is_set():
                        recording = self._recording(paths.pop(), paths, waiting)
                        if not await recording.is_settled():
                            break
                        await self._read(recording, self._reader)
                    else:
                        break
                await self._read_recent(recording)
        del self._waiting[directory]

    def _recording(self, path: str, later: list[str], waiting: set[str]) -> Recording:
        def has_next() -> bool:
            return bool(later) or any(_order(other) > _order(path) for other in waiting)

        return Recording(path, self._plan, self._positions, self._stop, has_next)

    async def _read_recent(self, recording: Recording) -> None:
        """A copied archive has many recent files, so one must grow before it gets a process."""
        while not (await recording.is_settled() or recording.has_grown or self._stop.is_set()):
            await pause(self._stop, _POLL_S)
        if recording.has_grown:
            async with Reader(self._plan.clips, self._stop) as reader:
                await self._read(recording, reader)
        else:
            async with self._turn:
                await self._read(recording, self._reader)

    async def _read(self, recording: Recording, reader: Reader) -> None:
        async with aclosing(recording.events(reader)) as events:
            async for event in events:
                await self._offer(event)

    async def _offer(self, event: Event) -> None:
        """Waits until the receiver has taken the event."""
        is_taken = asyncio.Event()
        self._offers.put_nowait((event, is_taken))
        await is_taken.wait()


def _scan(directory: str, stamps: dict[str, str]) -> list[str]:
    """Adds the directory's videos to `stamps`, and returns its subdirectories."""
    directories = []
    with os.scandir(directory) as entries:
        for entry in entries:
            with suppress(OSError):  # The recorder has just deleted it.
                if _VIDEO.search(entry.name) and entry.is_file():
                    if not _TEMPORARY.search(entry.name):
                        stamps[entry.path] = stamp_of(entry.stat())
                elif entry.is_dir() and not is_hidden(entry.name):
                    directories.append(entry.path)
    return directories


def _order(path: str) -> list[list[str | int]]:
    """Puts 9.ts before 10.ts."""
    parts = (re.split(r"([0-9]+)", part) for part in Path(path).parts)
    return [[int(text) if n % 2 else text for n, text in enumerate(part)] for part in parts]
