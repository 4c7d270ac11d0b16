"""Ends a tier that has work but makes no progress, after printing its queues and stacks."""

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
_CHECKS_PER_TIMEOUT = 10
_MAX_INTERVAL_S = 1.0
_STDERR = 2

log = logging.getLogger(__name__)


class StackReporter:
    """Prints the queues and every thread's stack, on request and on SIGUSR1.

    Create it before any other thread, so that all threads inherit its signal mask.
    """

    def __init__(self, tier: str) -> None:
        self.queues = "not serving yet"
        self._tier = tier
        faulthandler.enable(_STDERR)
        # A thread of its own waits for the signal. faulthandler's handler can crash on the frames
        # of running threads. Python's handler needs the main thread, which may be the stuck one, so
        # it is only a fallback.
        signal.signal(signal.SIGUSR1, lambda *_: self.print())
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        threading.Thread(target=self._print_on_signal, name="reporter", daemon=True).start()

    def print(self) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        lines = [f"The {self._tier} (process {os.getpid()}) has queues: {self.queues}\n"]
        for ident, frame in sys._current_frames().items():
            lines += [f"Thread {names.get(ident, ident)}:\n", *traceback.format_stack(frame)]
        # One write, because several tiers may share a log.
        os.write(_STDERR, "".join(lines).encode(errors="replace"))

    def _print_on_signal(self) -> None:
        while signal.sigwait({signal.SIGUSR1}):
            self.print()


@contextmanager
def watching(health: Health, reporter: StackReporter, timeout_s: float) -> Iterator[None]:
    watchdog = _Watchdog(health, reporter, timeout_s)
    thread = threading.Thread(target=watchdog.run, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watchdog.stopped.set()
        thread.join()  # The timers stay set, so they also end a tier that hangs in shutdown.


class _Watchdog:
    def __init__(self, health: Health, reporter: StackReporter, timeout_s: float) -> None:
        self.stopped = threading.Event()
        self._health = health
        self._timeout_s = timeout_s
        self._interval_s = min(timeout_s / _CHECKS_PER_TIMEOUT, _MAX_INTERVAL_S)
        self._reporter = reporter
        self._loop = asyncio.get_running_loop()
        self._loop_progress = Progress("event loop", lambda: True)
        reporter.queues = health.queues()

    def run(self) -> None:
        threads = [self._loop_progress, *self._health.threads]
        last_ticks = [-1] * len(threads)
        stuck_s = [0.0] * len(threads)
        while not self.stopped.is_set():
            self._set_timers()
            self._loop.call_soon_threadsafe(self._tick_event_loop)
            _wait_in_named_frame(f"queues: {self._reporter.queues}", self.stopped, self._interval_s)
            for index, thread in enumerate(threads):
                if thread.ticks == last_ticks[index] and thread.has_work():
                    stuck_s[index] += self._interval_s
                else:
                    stuck_s[index] = 0
                last_ticks[index] = thread.ticks
            longest_s = max(stuck_s)
            # Report unhealthy first, so that no new work is sent to a tier that is about to exit.
            self._health.is_stalled = longest_s >= self._timeout_s / 2
            if longest_s >= self._timeout_s:
                self._exit_stalled(threads[stuck_s.index(longest_s)])

    def _set_timers(self) -> None:
        """These timers catch a stall that holds the GIL, which stops the watchdog's thread too."""
        faulthandler.dump_traceback_later(self._timeout_s, exit=True, file=_STDERR)
        # Printing blocks if nobody reads the pipe. In that case SIGALRM ends the process.
        signal.setitimer(signal.ITIMER_REAL, 2 * self._timeout_s)

    def _tick_event_loop(self) -> None:
        self._loop_progress.tick()
        self._reporter.queues = self._health.queues()

    def _exit_stalled(self, thread: Progress) -> None:
        log.critical(
            "The %s has had work and made no progress for %g s (--watchdog-timeout). Exiting",
            thread.name,
            self._timeout_s,
        )
        self._reporter.print()
        os._exit(STALLED_STATUS)


def _wait_in_named_frame(name: str, event: threading.Event, seconds: float) -> None:
    """faulthandler prints only function names, so wait in a function that is called `name`."""
    FunctionType(_wait.__code__.replace(co_name=name), {})(event, seconds)


def _wait(event: threading.Event, seconds: float) -> None:
    event.wait(seconds)
