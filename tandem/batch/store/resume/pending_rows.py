"""Finds the rows that still need a caption.

The whole input is read before any request is sent. So an error on its last line is found at once,
and editing it does not affect a running job.
"""

import logging
import sqlite3
from collections.abc import Iterable, Iterator

from tandem.batch.errors import printable
from tandem.batch.files.storage import Storage
from tandem.batch.files.types import FileRef
from tandem.batch.inputs.rows import Row, digest
from tandem.batch.inputs.signatures import without_signatures
from tandem.batch.job import Job
from tandem.batch.questions.checks import ColumnChecks
from tandem.batch.store.report import JobStats
from tandem.batch.store.resume.earlier_lines import EarlierLines
from tandem.batch.store.resume.file_checks import FileChecks, in_threads
from tandem.batch.store.resume.row_table import RowTable
from tandem.batch.store.resume.skip_done import SkipDone
from tandem.batch.store.row_status import RowStatus

_Started = tuple[int, Row, RowStatus]  # A row that has lines, after its position in the input.

log = logging.getLogger(__name__)


class PendingRows:
    def __init__(
        self, job: Job, database: sqlite3.Connection, earlier: EarlierLines, storage: Storage
    ) -> None:
        self.stats = JobStats()
        self.total_rows = 0  # In this shard, finished or not.
        self.removed = 0  # Rows that have a caption, but were not read in this run.
        self.table = RowTable(database, earlier)
        self._job, self._database, self._earlier = job, database, earlier
        self._files = FileChecks(job, storage)
        self._count = 0

    @property
    def known_file(self) -> FileRef | None:
        return self._files.known_file

    def fill(self, column: str, rows: Iterable[Row]) -> None:
        self._take_earlier_lines(self._add_rows(column, rows))
        edited = self.table.take_edited_rows()
        self._take_earlier_lines((at, row, self._status(key)) for at, key, row in edited)
        self._count = self.table.count_pending()
        self._files.find_any_file(row for row, _ in self)
        self.removed = self.table.count_removed()
        if self.removed and self._job.limit is None:
            log.warning("Rows that are in the output but no longer in the input: %d", self.removed)
        if self.stats.changed:
            log.warning("Rows whose file has changed, and is done again: %d", self.stats.changed)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Row, RowStatus]]:
        return ((row, self._status(key)) for key, row in self.table.pending())

    def _status(self, key: str) -> RowStatus:
        return RowStatus.of(key, self._earlier.of(key))

    def _add_rows(self, column: str, rows: Iterable[Row]) -> Iterator[_Started]:
        """Adds each row of this shard to the table, and yields those that have lines."""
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
            status = self._status(self.table.add(position, identity))
            if status.lines:
                yield position, row, status
            elif skip_done and skip_done.claim(unsigned):
                self.stats.skipped += 1
                self.table.mark_skipped(position)
                self._files.find_any_file([row])
            else:
                self.table.add_pending(position, row)
            self.total_rows += 1
            if self.total_rows == job.limit:
                break
        checks.finish()
        if skip_done and not self.stats.skipped:
            log.warning("%s has a caption for none of these rows", printable(str(job.skip_done)))

    def _take_earlier_lines(self, started: Iterable[_Started]) -> None:
        checked = in_threads(lambda each: (*each, self._files.outdated(*each[1:])), started)
        for position, row, status, outdated in checked:
            if outdated:
                self.stats.changed += 1
                for line in outdated:
                    self._earlier.mark_outdated(line)
                status = self._status(status.key)
            self.stats.add_earlier_lines(status.lines)
            if outdated is None:
                self.stats.deferred += 1
            elif not status.is_complete:
                self.table.add_pending(position, row)
