"""Profiles each thread of a tier by its own CPU time, so that waiting does not count."""

import cProfile
import pstats
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

_MIN_THREAD_S = 0.01
_PRINTED_FUNCTIONS = 40


class Profiles:
    """Only a thread itself can start its profiler. That needs Python 3.11: later ones allow one."""

    def __init__(self) -> None:
        self._profiles: dict[threading.Thread, cProfile.Profile] = {}
        # The main thread starts late, at this signal, because loading is slow under a profiler.
        signal.signal(signal.SIGPROF, self._start)

    def follow_new_threads(self) -> None:
        threading.setprofile(self._start)

    def clear(self) -> None:
        if threading.main_thread() not in self._profiles:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGPROF)
        for profile in list(self._profiles.values()):
            profile.clear()

    def write(self, prefix: str) -> None:
        """Writes a pstats file for each busy thread, and one text with their top functions."""
        profiles = list(self._profiles.items())
        for _, profile in profiles:
            profile.snapshot_stats()
        with Path(f"{prefix}.txt").open("w") as text:
            for thread, profile in profiles:
                if sum(own_s for _, _, own_s, *_ in profile.stats.values()) < _MIN_THREAD_S:
                    continue
                print(f"Thread {thread.name}", file=text)
                # Given the profiler itself, pstats would stop it.
                snapshot = SimpleNamespace(stats=profile.stats, create_stats=lambda: None)
                stats = pstats.Stats(snapshot, stream=text)
                stats.dump_stats(f"{prefix}-{thread.name}.prof")
                for order in ("tottime", "cumtime"):
                    stats.strip_dirs().sort_stats(order).print_stats(_PRINTED_FUNCTIONS)

    def _start(self, *_: object) -> None:
        profile = cProfile.Profile(time.thread_time_ns, 1e-9)
        self._profiles[threading.current_thread()] = profile
        profile.enable()
