"""Finds the rows that still need a caption.

The whole input is read before any request is sent. So an error on its last line is found at once,
and editing it does not affect a running job.
"""

import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from tandem.batch.errors import printable
from tandem.batch.files.retries import Unknown
from tandem.batch.files.storage import Storage
from tandem.batch.files.types import FileRef
from tandem.batch.inputs.rows import Row, digest
from tandem.batch.inputs.signatures import without_signatures
from tandem.batch.job import Job
from tandem.batch.questions.checks import ColumnChecks
from tandem.batch.store import versions
from tandem.batch.store.earlier_lines import EarlierLines
from tandem.batch.store.report import JobStats
from tandem.batch.store.row_status import Line, RowStatus
from tandem.batch.store.row_table import RowTable
from tandem.batch.store.skip_done import SkipDone
from tandem_core.errors import TandemError

_THREADS = 16  # A look at a file on another machine mostly waits.
_ROWS_PER_THREAD = 64

Item = TypeVar("Item")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class PendingRows:
    def __init__(
        self, job: Job, database: sqlite3.Connection, earlier: EarlierLines, storage: Storage
    ) -> None:
        self.stats = JobStats()
        self.total_rows = 0  # In this shard, finished or not.
        self.removed = 0  # Rows that have a caption, but were not read in this run.
        self.known_file: FileRef | None = None  # A file that existed when the input was read.
        self.table = RowTable(database, earlier)
        self._job, self._database, self._earlier, self._storage = job, database, earlier, storage
        self._finished = 0
        self._has_warned = False

    def fill(self, column: str, rows: Iterable[Row]) -> None:
        self._add_rows(column, rows)
        self.table.match_edited_rows()
        self._take_earlier_lines()
        self.removed = self.table.count_removed()
        if self.removed and self._job.limit is None:
            log.warning("Rows that are in the output but no longer in the input: %d", self.removed)
        if len(self) and self.known_file is None:
            found = in_threads(self._existing_file, (row for row, _ in self))
            self.known_file = next(filter(None, found), None)

    def __len__(self) -> int:
        return self.total_rows - self._finished

    def __iter__(self) -> Iterator[tuple[Row, RowStatus]]:
        for _, key, row in self.table.unfinished():
            yield row, RowStatus.of(key, self._earlier.of(key))

    def _add_rows(self, column: str, rows: Iterable[Row]) -> None:
        job, questions = self._job, self._job.questions
        index, count = job.shard or (0, 1)
        checks = ColumnChecks(questions, str(job.source), job.prompt_name)
        skip_done = SkipDone(job.skip_done, column, job, self._database) if job.skip_done else None
        for position, row in enumerate(rows):
            checks.add(row, may_rename_caption=job.caption_column is not None)
            unsigned = without_signatures(row)
            if count > 1 and int(digest(unsigned.path), 16) % count != index:
                continue
            identity = unsigned.identity
            if taken := questions.taken_from(row.columns):
                request, _, columns = identity.partition("-")
                identity = f"{digest(request + taken)}-{columns}"
            key = self.table.add(position, identity, row)
            if skip_done and not self._earlier.of(key) and skip_done.claim(unsigned):
                self.stats.skipped += 1
                self._finished += 1
                self.table.finish(position, has_lines=False)
                self.known_file = self.known_file or self._existing_file(row)
            self.total_rows += 1
            if self.total_rows == job.limit:
                break
        checks.finish()
        if skip_done and not self.stats.skipped:
            log.warning("%s has a caption for none of these rows", printable(str(job.skip_done)))

    def _take_earlier_lines(self) -> None:
        earlier = (
            (position, row, RowStatus.of(key, self._earlier.of(key)))
            for position, key, row in self.table.unfinished(with_lines=True)
        )
        for position, status, outdated in in_threads(
            lambda each: (each[0], each[2], self._outdated(*each[1:])), earlier
        ):
            if outdated:
                self.stats.changed += 1
                for line in outdated:
                    self._earlier.mark_outdated(line)
                status = RowStatus.of(status.key, self._earlier.of(status.key))
            self.stats.add_earlier_lines(status.lines)
            if status.is_complete or outdated is None:
                self.stats.deferred += outdated is None
                self._finished += 1
                self.table.finish(position)
        if self.stats.changed:
            log.warning("Rows whose file has changed, and is done again: %d", self.stats.changed)

    def _outdated(self, row: Row, status: RowStatus) -> list[Line] | None:
        """Returns None if the row is left for a later run. A file that is gone keeps its lines."""
        if self.known_file and not any(line.files for line in status.lines):
            return []
        try:
            stats = [self._storage.stat(ref) for ref in row.files]
            self.known_file = self.known_file or next(iter(row.files), None)
            if versions.look_unchanged(status, stats):
                return []
            if self._job.is_too_new(stats):
                return None
            return versions.find_outdated(status, row.files, self._storage)
        except Unknown as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("Some files are not checked for changes. %s", printable(str(error)))
            return []
        except TandemError:
            return []

    def _existing_file(self, row: Row) -> FileRef | None:
        try:
            return next((ref for ref in row.files if self._storage.stat(ref)), None)
        except Unknown:  # The runner finds out.
            return row.files[0]
        except TandemError:
            return None


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `Executor.map`, which would read all items at once. It starts with a single item."""
    unread, size = iter(items), 1
    threads = ThreadPoolExecutor(_THREADS)
    try:
        while batch := list(islice(unread, size)):
            step = -(-len(batch) // _THREADS)
            parts = [batch[start : start + step] for start in range(0, len(batch), step)]
            yield from chain.from_iterable(threads.map(lambda part: [*map(function, part)], parts))
            size = min(size * _THREADS, _THREADS * _ROWS_PER_THREAD)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
