"""Ends a tier that has work and makes no progress, after saying where it is stuck."""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

from tandem_core.runtime.health import Health, Progress

STALLED_STATUS = 70
_LOOKS_PER_TIMEOUT = 10
_LONGEST_LOOK_S = 1.0
_STDERR = 2

log = logging.getLogger(__name__)


class Reporter:
    """Prints the queues and every thread's stack, also at SIGUSR1. Make it before other threads."""

    def __init__(self, tier: str) -> None:
        self.queues = "not serving yet"
        self._tier = tier
        faulthandler.enable(_STDERR)
        # Not faulthandler's own handler, which reads running threads' frames and can crash on them.
        # Python's needs the main thread, which may be the one that is stuck, so it only stands by.
        signal.signal(signal.SIGUSR1, lambda *_: self.print())
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        threading.Thread(target=self._print_at_signals, name="reporter", daemon=True).start()

    def print(self) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        lines = [f"The {self._tier} (process {os.getpid()}) has queues: {self.queues}\n"]
        for ident, frame in sys._current_frames().items():
            lines += [f"Thread {names.get(ident, ident)}:\n", *traceback.format_stack(frame)]
        # In one write, as tiers may share a log.
        os.write(_STDERR, "".join(lines).encode(errors="replace"))

    def _print_at_signals(self) -> None:
        while signal.sigwait({signal.SIGUSR1}):
            self.print()


@contextmanager
def watching(health: Health, reporter: Reporter, timeout_s: float) -> Iterator[None]:
    watchdog = _Watchdog(health, reporter, timeout_s)
    thread = threading.Thread(target=watchdog.run, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watchdog.stopped.set()
        thread.join()  # Its timers stay set, so that a tier cannot hang while it stops either.


class _Watchdog:
    def __init__(self, health: Health, reporter: Reporter, timeout_s: float) -> None:
        self.stopped = threading.Event()
        self._health = health
        self._timeout_s = timeout_s
        self._look_s = min(timeout_s / _LOOKS_PER_TIMEOUT, _LONGEST_LOOK_S)
        self._reporter = reporter
        self._loop = asyncio.get_running_loop()
        self._loop_progress = Progress("event loop", lambda: True)
        reporter.queues = health.queues()

    def run(self) -> None:
        threads = [self._loop_progress, *self._health.threads]
        ticks, stuck_s = [-1] * len(threads), [0.0] * len(threads)
        while not self.stopped.is_set():
            self._set_timers()
            self._loop.call_soon_threadsafe(self._visit_loop)
            _wait_in_a_frame_called(f"queues: {self._reporter.queues}", self.stopped, self._look_s)
            for at, thread in enumerate(threads):
                is_stuck = thread.ticks == ticks[at] and thread.has_work()
                ticks[at], stuck_s[at] = thread.ticks, (stuck_s[at] + self._look_s) * is_stuck
            # Unhealthy first, so that no new work is sent to a tier that is about to exit.
            self._health.is_stalled = max(stuck_s) >= self._timeout_s / 2
            if max(stuck_s) >= self._timeout_s:
                self._give_up(threads[stuck_s.index(max(stuck_s))])

    def _set_timers(self) -> None:
        """For a stall that holds the GIL, and so stops this thread too."""
        faulthandler.dump_traceback_later(self._timeout_s, exit=True, file=_STDERR)
        # Printing can itself block, on a pipe that nobody reads. The system then ends the process.
        signal.setitimer(signal.ITIMER_REAL, 2 * self._timeout_s)

    def _visit_loop(self) -> None:
        self._loop_progress.tick()
        self._reporter.queues = self._health.queues()

    def _give_up(self, thread: Progress) -> None:
        log.critical(
            "The %s has had work and made no progress for %g s (--watchdog-timeout). Exiting",
            *(thread.name, self._timeout_s),
        )
        self._reporter.print()
        os._exit(STALLED_STATUS)


def _wait_in_a_frame_called(name: str, event: threading.Event, seconds: float) -> None:
    """Without the GIL only frames can be printed, so the queues go into the name of one."""
    FunctionType(_wait.__code__.replace(co_name=name), {})(event, seconds)


def _wait(event: threading.Event, seconds: float) -> None:
    event.wait(seconds)
