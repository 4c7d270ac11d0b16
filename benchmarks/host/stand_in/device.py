"""The stand-in's queue of work and its clock. All streams share the one queue."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Device:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.free_at = 0.0  # When the queued work ends.
        self.launches: list[tuple[float, int]] = []  # The time of each, and its number of kernels.
        self.overhead_s: Counter[int] = Counter()  # The stand-in's own CPU time, by thread.
        self._clock = clock
        self._stopped_s = 0.0
        self._queued_s = 0.0

    def now(self) -> float:
        return self._clock() - self._stopped_s

    def launch(self, kernels: int = 1) -> None:
        self.launches.append((self._clock() - self._stopped_s, kernels))

    def run(self, seconds: float) -> None:
        """Shares `seconds` of work among the kernels launched since the last call.

        No kernel starts before its launch, so a host that launches slowly leaves gaps.
        """
        launches, self.launches = self.launches, []
        kernel_s = seconds / sum(kernels for _, kernels in launches)
        for launched_at, kernels in launches:
            self.free_at = max(self.free_at, launched_at) + kernels * kernel_s
        self._queued_s += seconds

    def busy_s(self) -> float:
        """The work that is done by now."""
        return self._queued_s - max(self.free_at - self.now(), 0)

    def wait(self, until: float | None = None) -> None:
        """Sleeps without the GIL, by default until the queue is empty."""
        until = self.free_at if until is None else until
        while (left := until - self.now()) > 0:
            time.sleep(left)

    @contextmanager
    def overhead(self) -> Iterator[None]:
        """For work that a GPU's host would not do. It stops the clock, so it causes no idling."""
        began_at, cpu_s = self.now(), time.thread_time()
        try:
            yield
        finally:
            self.overhead_s[threading.get_ident()] += time.thread_time() - cpu_s
            self._stopped_s = self._clock() - began_at

    def thread_cpu_s(self) -> float:
        """The calling thread's CPU time, without the stand-in's overhead."""
        return time.thread_time() - self.overhead_s[threading.get_ident()]

    def process_cpu_s(self) -> float:
        return time.process_time() - sum(list(self.overhead_s.values()))


DEVICE = Device()
