"""The rows that still need a caption.

The whole input is read before any request is sent. So an error on its last line is found at once,
and editing it does not affect a running job. The rows wait in a temporary file, to save memory.
"""

import logging
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.rows import Row, digest
from tandem.batch.inputs.windows import Window
from tandem.batch.job import Job
from tandem.batch.store import edited_rows
from tandem.batch.store.append_only_file import writing
from tandem.batch.store.report import JobStats
from tandem.batch.store.row_status import RowStatus, columns_of_lines
from tandem.batch.store.skip_done import SkipDone
from tandem.client.inputs import Media
from tandem_core.errors import TandemError

_MAX_BYTES_IN_MEMORY = 1 << 20

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Task:
    """One request to send: for a whole row, or for one window of its video."""

    row: Row
    status: RowStatus
    window: Window | None = None
    needs_windows: bool = False  # If true, the request finds the windows and gives no caption.
    progress: float = 1  # The fraction of a row that this task counts for in the progress bar.
    retries: int = 0

    def media(self, file: Path) -> Media:
        times = self.window or self.row
        return Media(file, start_s=times.start_s, end_s=times.end_s)

    def split(self, windows: list[Window]) -> list["Task"]:
        """Returns a task for each window that has no line in the output yet."""
        status = self.status
        if status.is_windowed and status.windows != len(windows):
            # A longer video may have grown. In a shorter one, the old windows held other frames.
            is_shorter = len(windows) < status.windows
            log.warning(
                "%s had %d windows in an earlier run, and now has %d. Its file has changed, or its "
                "length is now read correctly. %s",
                printable(self.row.path),
                status.windows,
                len(windows),
                "All of it is captioned again. Use the lines with the highest tandem.revision"
                if is_shorter
                else "Delete its lines to caption all of it again",
            )
            if is_shorter:
                status.begin_revision(status.revision + 1)
        missing = [window for window in windows if not status.has_window(window.index)]
        return [Task(self.row, status, each, progress=1 / len(missing)) for each in missing]


class PendingRows:
    def __init__(self, job: Job) -> None:
        self.stats = JobStats()
        self.total_rows = 0  # In this shard, finished or not.
        self.known_file: Path | None = None  # A media file that existed when the input was read.
        self._job = job
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._statuses: list[RowStatus] = []  # One for each row in the file.

    def fill(self, column: str, rows: Iterable[Row], statuses: dict[str, RowStatus]) -> None:
        """Stores the unfinished rows. Removes the entry of each row from `statuses`."""
        job = self._job
        skip_done = SkipDone(job.skip_done, column, job) if job.skip_done else None
        own_prompts = 0
        with writing(Path("a temporary file")):
            for key, row in self._rows_in_shard(rows):
                if row.prompt is not None:
                    own_prompts += 1
                status = statuses.pop(key, None)
                if status is None and skip_done and skip_done.claim(row):
                    self.stats.skipped += 1
                elif status and status.is_complete:
                    self.stats.add_earlier_lines(status)
                else:
                    self._statuses.append(status or RowStatus(key))
                    self._file.write(pickle.dumps(row))
            self._file.flush()
        self._match_edited_rows(statuses)
        removed = sum(status.captioned > 0 for status in statuses.values())
        for status in self._statuses:
            self.stats.add_earlier_lines(status)

        if own_prompts and job.prompt:
            log.warning("Rows whose own prompt takes the place of --prompt: %d", own_prompts)
        if skip_done and not self.stats.skipped:
            log.warning("%s has a caption for none of these rows", printable(str(job.skip_done)))
        if removed:
            log.warning("Rows that are in the output but no longer in the input: %d", removed)

    def __len__(self) -> int:
        return sum(not status.is_complete for status in self._statuses)

    def __iter__(self) -> Iterator[Task]:
        self._file.seek(0)
        for status in self._statuses:
            row = pickle.load(self._file)
            if not status.is_complete:
                yield Task(row, status, needs_windows=self._job.window is not None)

    def close(self) -> None:
        with suppress(OSError):  # The disk is full, and `fill` has reported that.
            self._file.close()

    def _rows_in_shard(self, rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
        """Yields each row with its key. A key has no line number, so rows may be reordered."""
        index, count = self._job.shard or (0, 1)
        root = self._job.root
        copies: dict[str, int] = {}
        for row in rows:
            self._check(row)
            if count > 1 and int(digest(row.path), 16) % count != index:
                continue
            if self.known_file is None:
                with suppress(TandemError):
                    self.known_file = row.file(root)
            self.total_rows += 1
            identity = row.identity
            copy = copies.get(identity, 0)  # Identical rows are numbered, so each gets a line.
            copies[identity] = copy + 1
            yield f"{identity}-{copy}", row

    def _check(self, row: Row) -> None:
        job = self._job
        if not (row.prompt or job.prompt or row.error):
            place = f"{job.source}, line {row.line}" if row.line else job.source
            raise BatchError(f"{place}: there is no prompt. Give one with --prompt.")
        if job.caption_column is None and "caption" in row.columns:
            raise BatchError(
                f"{job.source}, line {row.line}: there is a column 'caption' already. Name the "
                "new one with --caption-column."
            )

    def _match_edited_rows(self, unmatched: dict[str, RowStatus]) -> None:
        """Gives each edited row the status of its old lines, and removes that from `unmatched`."""
        old_by_request: defaultdict[str, list[str]] = defaultdict(list)
        for key, status in unmatched.items():
            old_by_request[status.request_digest].append(key)
        new_by_request: defaultdict[str, list[int]] = defaultdict(list)
        for index, status in enumerate(self._statuses if unmatched else ()):
            if not status.done and status.request_digest in old_by_request:
                new_by_request[status.request_digest].append(index)
        # With one row and one line for a request, there is no choice, and no id must be read.
        groups = [(new, old_by_request[request]) for request, new in new_by_request.items()]
        ids = self._read_ids([(new, old) for new, old in groups if len(new) + len(old) > 2])
        for indices, old in groups:
            new = [self._statuses[index].key for index in indices]
            matches = edited_rows.match(new, old, ids)
            for index, key in zip(indices, new, strict=True):
                if key in matches:
                    self._statuses[index] = unmatched.pop(matches[key])

    def _read_ids(self, groups: list[tuple[list[int], list[str]]]) -> dict[str, edited_rows.Ids]:
        """Returns the ids of these pending rows and old lines, by key."""
        if not groups:
            return {}
        keys = {self._statuses[index].key for new, _ in groups for index in new}
        keys.update(key for _, old in groups for key in old)
        records = chain(
            columns_of_lines(self._job.results_file),
            columns_of_lines(self._job.errors_file),
            ((task.status.key, task.row.columns) for task in self),
        )
        return {key: edited_rows.ids_of(columns) for key, columns in records if key in keys}
