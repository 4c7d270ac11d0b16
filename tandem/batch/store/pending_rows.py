"""The rows that are still to do.

The input is read once, to its end, before any work: a fault on its last line is found at once, and
an edit during the weeks that follow changes nothing. The rows to do wait in a temporary file.
"""

import logging
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.rows import Row, digest
from tandem.batch.job import Job
from tandem.batch.store.append_only_file import writing
from tandem.batch.store.report import JobStats
from tandem.batch.store.row_status import RowStatus
from tandem.batch.store.skip_done import SkipDone
from tandem_core.errors import TandemError

_SPOOL_IN_MEMORY_BYTES = 1 << 20

log = logging.getLogger(__name__)


class PendingRows:
    def __init__(self, job: Job) -> None:
        self.tally = JobStats()
        self.rows_in_all = 0
        self.known_file: Path | None = None  # One that was there when the input was read.
        self._job = job
        self._root = job.root
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_IN_MEMORY_BYTES)  # noqa: SIM115
        self._pasts: list[RowStatus] = []  # One for each row in the spool.

    def fill(self, column: str, rows: Iterable[Row], pasts: dict[str, RowStatus]) -> None:
        """Takes from `pasts` those that it finds a row for."""
        job = self._job
        old = job.skip_done and SkipDone(job.skip_done, column, job)
        own_prompts = 0
        with writing(Path("a temporary file")):
            for key, row in self._keyed(rows):
                own_prompts += row.prompt is not None
                past = pasts.pop(key, None)
                if past is None and old and old.take(row):
                    self.tally.skipped += 1
                elif past and past.is_complete:
                    self.tally.add_past(past)
                else:
                    self._pasts.append(past or RowStatus(key))
                    self._spool.write(pickle.dumps(row))
            self._spool.flush()
        strays = self._match_edited_rows(pasts.values())
        for past in self._pasts:
            self.tally.add_past(past)

        if own_prompts and job.prompt:
            log.warning("Rows whose own prompt takes the place of --prompt: %d", own_prompts)
        if old and not self.tally.skipped:
            log.warning("%s has a caption for none of these rows", printable(str(job.skip_done)))
        if strays:
            log.warning("Captioned rows that are no longer in the input, and stay: %d", strays)

    def __len__(self) -> int:
        return sum(not past.is_complete for past in self._pasts)

    def __iter__(self) -> Iterator[tuple[Row, RowStatus]]:
        self._spool.seek(0)
        for past in self._pasts:
            row = pickle.load(self._spool)
            if not past.is_complete:
                yield row, past

    def close(self) -> None:
        with suppress(OSError):  # A full disk, which has been reported.
            self._spool.close()

    def _keyed(self, rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
        """This shard's rows. A key has no line number in it, so it survives any reordering."""
        index, count = self._job.shard or (0, 1)
        copies: dict[str, int] = {}
        for row in rows:
            self._check(row)
            if count > 1 and int(digest(row.path), 16) % count != index:
                continue
            if self.known_file is None:
                with suppress(TandemError):
                    self.known_file = row.file(self._root)
            self.rows_in_all += 1
            identity = row.identity
            copies[identity] = copy = copies.get(identity, -1) + 1
            yield f"{identity}-{copy}", row

    def _check(self, row: Row) -> None:
        job = self._job
        if not (row.prompt or job.prompt or row.fault):
            place = f"{job.source}, line {row.line}" if row.line else job.source
            raise BatchError(f"{place}: there is no prompt. Give one with --prompt.")
        if job.caption_column is None and "caption" in row.columns:
            raise BatchError(
                f"{job.source}, line {row.line}: there is a column 'caption' already. Name the "
                "new one with --caption-column."
            )

    def _match_edited_rows(self, unclaimed: Iterable[RowStatus]) -> int:
        """A row that asks what a vanished one did is that row, with other columns edited.

        Returns how many captioned rows are left over.
        """
        by_question: defaultdict[str, list[RowStatus]] = defaultdict(list)
        for past in unclaimed:
            by_question[past.key.partition("-")[0]].append(past)
        for place, past in enumerate(self._pasts):
            if not past.done and (alike := by_question.get(past.key.partition("-")[0])):
                self._pasts[place] = alike.pop(0)
        return sum(bool(past.captioned) for alike in by_question.values() for past in alike)
