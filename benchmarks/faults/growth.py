"""Finds leaks, from samples of each process's memory, descriptors and temporary files."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MAX_RATIO = 1.1
MAX_NEW_DESCRIPTORS = 16
MAX_NEW_DISK_MB = 1

# A name, its process, and its temporary folder if it has one of its own.
Watched = tuple[str, psutil.Process, Path | None]


class Usage(NamedTuple):
    memory_mb: float
    descriptors: float
    disk_mb: float


class Growth:
    def __init__(self, watched: Callable[[], Iterable[Watched]], every_s: float) -> None:
        self._watched, self._every_s = watched, every_s
        self._samples: dict[str, dict[int, list[Usage]]] = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def sampling(self) -> Iterator[None]:
        is_done = threading.Event()

        def sample() -> None:
            while not is_done.wait(self._every_s):
                with suppress(psutil.Error):
                    for name, process, folder in self._watched():
                        # Pages of files are left out. Linux can drop them, which would hide a leak.
                        info = process.memory_info()
                        if memory := info.rss - info.shared:  # A zombie has none.
                            usage = Usage(memory / 1e6, process.num_fds(), _disk_mb(folder))
                            self._samples[name][process.pid].append(usage)

        thread = threading.Thread(target=sample)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()

    def report(self) -> bool:
        """Compares the second and last quarters of each name's longest life. True if none grew."""
        is_flat = True
        for name, lives in self._samples.items():
            life = max(lives.values(), key=len)
            if len(life) < 4:
                print(f"{name} never lived long enough to measure.")
                continue
            early, late = _quarters(life)
            # A folder outlives its process, so its files are compared over the whole run.
            early_disk, late_disk = _quarters([usage for each in lives.values() for usage in each])
            has_grown = (
                late.memory_mb > MAX_RATIO * early.memory_mb
                or late.descriptors > early.descriptors + MAX_NEW_DESCRIPTORS
                or late_disk.disk_mb > MAX_RATIO * early_disk.disk_mb + MAX_NEW_DISK_MB
            )
            print(
                f"{name:<13}{len(life) * self._every_s:6.0f} s:"
                f" memory {early.memory_mb:.0f} then {late.memory_mb:.0f} MB,"
                f" descriptors {early.descriptors:.0f} then {late.descriptors:.0f},"
                f" disk {early_disk.disk_mb:.1f} then {late_disk.disk_mb:.1f} MB"
                f"{'  GREW' if has_grown else ''}"
            )
            is_flat &= not has_grown
        return is_flat


def _quarters(samples: list[Usage]) -> tuple[Usage, Usage]:
    size = len(samples) // 4
    second, last = (
        Usage(*map(statistics.median, zip(*part, strict=True)))
        for part in (samples[size : 2 * size], samples[-size:])
    )
    return second, last


def _disk_mb(folder: Path | None) -> float:
    total = 0
    with suppress(FileNotFoundError):  # A tier may delete a whole folder meanwhile.
        for path in folder.rglob("*") if folder else ():
            with suppress(FileNotFoundError):
                total += path.stat().st_size
    return total / 1e6
