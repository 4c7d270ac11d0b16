"""Follows a source as `tandem watch` does, and reads its clips as the encoder does."""

import asyncio
import threading
import time
from contextlib import aclosing, suppress
from itertools import pairwise

import psutil
import pytest

from tandem.watch.sources.follow import follow, source_of
from tandem.watch.sources.process import pause
from tandem.watch.sources.types import Gap, Notice, Plan, Position, Window
from tests.support.media.drawing import Upload
from tests.support.patience import PATIENCE_S, eventually


class Follower:
    """Collects a source's events in a thread. It takes no more than `limit` of them."""

    def __init__(self, source, folder, window=1, overlap=0, *, origin=None, after=(), limit=None):
        """`after` has the events of an earlier run."""
        self.clips = folder / f"clips-{time.monotonic_ns()}"
        self.clips.mkdir()
        self.events, self.limit, self.origin = [], limit, origin or time.time()
        positions = {
            event.source: Position(
                event.end_s if hasattr(event, "end_s") else event.start_s,
                not isinstance(event, Window | Gap),
                event.version,
            )
            for event in after
            if not isinstance(event, Notice)
        }
        self._source = source_of(str(source))
        self._plan = Plan(window, overlap, self.clips, self.origin, positions)
        self._loop, self._stop, self._error = asyncio.new_event_loop(), asyncio.Event(), None

    def __enter__(self):
        self._task = self._loop.create_task(self._collect())
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._task.cancel)
        self.wait_for_end()
        self._loop.close()

    def _run(self):
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
        except Exception as error:
            self._error = error

    async def _collect(self):
        async with aclosing(follow(self._source, self._plan, self._stop)) as events:
            async for event in events:
                self.events.append(event)
                while len(self.events) == self.limit and not self._stop.is_set():
                    await pause(self._stop, 0.01)

    def stop(self):
        self._loop.call_soon_threadsafe(self._stop.set)
        return self.wait_for_end()

    def wait_for_end(self):
        self._thread.join(PATIENCE_S)
        assert not self._thread.is_alive()
        if self._error:
            raise self._error
        return self

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def wait_for(self, kind, count=1):
        """Waits until there are `count` events of a kind in all."""
        eventually(lambda: not self._thread.is_alive() or len(self.of(kind)) >= count)
        assert len(self.of(kind)) >= count, (self._error, self.events)
        return self.of(kind)

    def readers(self):
        def is_mine(process):
            with suppress(psutil.Error):
                return str(self.clips) in process.cmdline()

        return list(filter(is_mine, psutil.Process().children()))

    def spans(self):
        return [(event.start_s, event.end_s) for event in self.of(Window | Gap)]

    def numbers(self):
        """The number on each frame of each window."""
        return [number for window in self.of(Window) for number in numbers_in(window)]


def read_whole(source, folder, *sizes, **options):
    with Follower(source, folder, *sizes, **options) as follower:
        return follower.wait_for_end()


def upload_of(window):
    return Upload(window.clip.with_suffix(".upload"), window.clip.read_bytes())


def numbers_in(window):
    """Also checks that the clip has the whole window, and is read without a warning."""
    upload = upload_of(window)
    options = {"start_s": window.clip_start_s, "end_s": window.clip_end_s, "num_frames": -1}
    probe = upload.probe(verify=True, **options)
    assert probe.warnings == ()
    assert window.clip_end_s - window.clip_start_s == pytest.approx(window.end_s - window.start_s)
    assert probe.duration_s >= window.clip_end_s - 0.002
    return upload.numbers(**options)


def assert_contiguous(spans, start_s=0):
    assert spans[0][0] == start_s
    assert all(start < end for start, end in spans)
    assert all(before[1] == after[0] for before, after in pairwise(spans)), spans
