"""Looks at the rows' files before a run sends any request."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from tandem.batch.errors import printable
from tandem.batch.files.retries import Unknown
from tandem.batch.files.storage import Storage
from tandem.batch.files.types import FileRef
from tandem.batch.inputs.rows import Row
from tandem.batch.job import Job
from tandem.batch.store import versions
from tandem.batch.store.row_status import Line, RowStatus
from tandem_core.errors import TandemError

_THREADS = 16
_MAX_BATCH = 512
_QUICK_S = 200e-6  # A local disk answers sooner, and threads would only slow that down.

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class FileChecks:
    def __init__(self, job: Job, storage: Storage) -> None:
        self.known_file: FileRef | None = None  # A file that existed when the input was read.
        self._job, self._storage = job, storage
        self._has_warned = False

    def outdated(self, row: Row, status: RowStatus) -> list[Line] | None:
        """Returns None if the row is left for a later run. A file that is gone keeps its lines."""
        if self.known_file and not status.files:
            return []
        try:
            stats = [self._storage.stat(ref) for ref in row.files]
            self.known_file = self.known_file or next(iter(row.files), None)
            if versions.look_unchanged(status, stats):
                return []
            if self._job.is_too_new(stats):
                return None
            return versions.find_outdated(status, row.files, stats, self._storage)
        except Unknown as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("Some files are not checked for changes. %s", printable(str(error)))
            return []
        except TandemError:
            return []

    def find_any_file(self, rows: Iterable[Row]) -> None:
        if self.known_file is None:
            self.known_file = next(filter(None, in_threads(self._existing_file, rows)), None)

    def _existing_file(self, row: Row) -> FileRef | None:
        try:
            return next((ref for ref in row.files if self._storage.stat(ref)), None)
        except Unknown:  # The runner finds out.
            return row.files[0]
        except TandemError:
            return None


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `Executor.map`, but reads the items in batches, and uses threads only while it waits."""
    unread, size = iter(items), 1
    threads = ThreadPoolExecutor(_THREADS)
    try:
        while batch := list(islice(unread, size)):
            results: list[Result] = []
            started = time.monotonic()
            for item in batch:
                results.append(function(item))
                if time.monotonic() - started > _QUICK_S * (len(results) + _THREADS):
                    break
            yield from chain(results, threads.map(function, batch[len(results) :]))
            size = min(size * _THREADS, _MAX_BATCH)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
