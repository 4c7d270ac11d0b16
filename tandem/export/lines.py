"""Reads the current lines of a job, in the input's order and then by time.

The lines stay in their files. A temporary SQLite database sorts their offsets on disk, so memory
does not grow with the job. The job may be running: lines that it adds later are left out.
"""

import json
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json
from tqdm import tqdm

from tandem.batch import exact_json
from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import get_cell, is_blank
from tandem.batch.inputs.rows import Row
from tandem.batch.questions.alerts import THRESHOLD
from tandem.batch.store.settings import FORMAT_VERSION, check_version
from tandem.export.stored_job import StoredJob, find_jobs

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    PRAGMA cache_size = -8000;
    CREATE TABLE lines (
        key, revision, part, parts, name, start, failed, has_order, file, number, offset, size, crc
    );
    CREATE TABLE positions (position, key);
"""
_SORT = """
    CREATE INDEX position_of ON positions (key, position);
    CREATE TABLE revised (key PRIMARY KEY, revision);
    INSERT INTO revised SELECT key, max(revision) FROM lines WHERE revision > 0 GROUP BY key;
    DELETE FROM lines WHERE revision < (SELECT revision FROM revised WHERE key = lines.key);
    -- SQLite takes the other columns from the line with the maximum: a caption before an error,
    -- and then the later line.
    CREATE TABLE current AS
        SELECT *, max(rowid - (failed << 48)), count(*) - 1 AS repeats,
            (SELECT position FROM positions WHERE key = lines.key) AS position
        FROM lines GROUP BY key, part, start;
    DROP TABLE lines;
    CREATE TABLE sorted AS SELECT file, number, offset, size, crc FROM current
        ORDER BY position NULLS LAST, name, start, key, part;
"""
_BY_ROW = """
    SELECT file, number, offset, size, crc FROM current
    ORDER BY position NULLS LAST, name, min(start) OVER (PARTITION BY key), key, start
"""
_COUNT_LINES = """
    SELECT count(*), total(failed), total(repeats), total(has_order AND position IS NULL)
    FROM current
"""
# A line without a window stands for its whole row.
_COUNT_UNFINISHED_ROWS = """
    SELECT (SELECT count(*) FROM positions) - total(is_listed)
        + total(is_partial AND (is_listed OR NOT has_order))
    FROM (
        SELECT position IS NOT NULL AS is_listed, has_order,
            count(part) = count(*) AND count(*) < max(parts) AS is_partial
        FROM current GROUP BY key
    )
"""

log = logging.getLogger(__name__)


class Line(NamedTuple):
    columns: dict[str, Any]  # Each number is an `exact_json.Number`. A failed line has `error`.
    path: Path
    number: int
    size: int  # In bytes.


class CurrentLines:
    """Can be read several times, and gives the same lines each time."""

    def __init__(self, jobs: list[StoredJob], index: sqlite3.Connection, stack: ExitStack) -> None:
        self.jobs = jobs
        self.settings = jobs[0].settings
        self.answer_columns = jobs[0].answer_columns
        self.alert_questions: dict[str, str] = self.settings.get("alert", {})
        self.threshold: float = self.settings.get("alert_threshold", THRESHOLD)
        self._index = index
        # The files stay open, because a run can replace them.
        self._files: list[tuple[Path, BinaryIO]] = []
        index.executescript(_TABLES)
        for job in jobs:
            has_order = job.order_file.exists()
            for path in filter(Path.exists, (job.results_file, job.errors_file)):
                self._files.append((path, stack.enter_context(path.open("rb"))))
                entries = self._entries(len(self._files) - 1, has_order)
                index.executemany(f"INSERT INTO lines VALUES (?{', ?' * 12})", entries)
            # A run writes the order before its lines, so this order is no older than the lines.
            index.executemany("INSERT INTO positions VALUES (?, ?)", _positions(job))
        index.executescript(_SORT)
        self.count, self.failed, repeats, left = map(int, index.execute(_COUNT_LINES).fetchone())
        self.unfinished_rows = int(index.execute(_COUNT_UNFINISHED_ROWS).fetchone()[0])
        if repeats:
            log.warning("Lines left out, because their row or window has another: %d", repeats)
        if left:
            log.warning("Lines that go last, because their rows have left the input: %d", left)

    def __iter__(self) -> Iterator[Line]:
        return self._read("SELECT * FROM sorted ORDER BY rowid")

    def by_row(self) -> Iterator[Line]:
        """Keeps a row's windows together, even among rows of one file that have no position."""
        return self._read(_BY_ROW) if self.has_windows else iter(self)

    def _read(self, query: str) -> Iterator[Line]:
        has_own_times = "window" in self.settings and "column" in self.settings  # Not a camera.
        entries = self._index.execute(query)
        shown = tqdm(entries, total=self.count, unit=" lines", disable=None, delay=2, leave=False)
        for file_index, number, offset, size, crc in shown:
            path, file = self._files[file_index]
            data = os.pread(file.fileno(), size, offset)
            if zlib.crc32(data) != crc:  # --retry-failed empties the errors file.
                raise BatchError(f"{path} was rewritten while it was read. Try again.")
            try:
                columns = exact_json.parse(data.decode().removeprefix("\ufeff"))
            except ValueError as error:
                raise BatchError(f"{path}, line {number} is damaged: {error}.") from None
            if has_own_times and "window" not in columns.get("tandem", ()):
                columns = _with_own_times_renamed(columns)
            yield Line(columns, path, number, size)

    def finish_reasons(self, line: Line) -> dict[str, Any]:
        """Returns the reason for each of the line's columns that holds an answer."""
        columns = line.columns
        reasons = columns.get("finish_reasons")  # A line with one answer does not have this.
        if "ask" in self.settings and isinstance(reasons, dict):
            return reasons
        if "finish_reason" not in columns:
            return {}
        # With only alerts, a `caption` is the row's own, unless the row has a prompt.
        prompt = self.settings.get("prompt_column", "prompt")
        if self.has_only_alerts and is_blank(get_cell(columns, prompt)):
            return {}
        return {self.answer_columns[-1]: columns["finish_reason"]}

    @cached_property
    def has_windows(self) -> bool:
        """The lines say so too, if they were copied without their settings."""
        query = "SELECT 1 FROM current WHERE part IS NOT NULL OR key LIKE '(%' LIMIT 1"
        return "window" in self.settings or bool(self._index.execute(query).fetchall())

    @cached_property
    def has_only_alerts(self) -> bool:
        questions = {"alert", "ask", "prompt", "prompt_template"}
        return questions & self.settings.keys() == {"alert"}

    @cached_property
    def numbered_sources(self) -> set[str]:
        """`tandem watch` calls a file that has replaced PATH `PATH (2)`, and so on."""
        query = "SELECT DISTINCT name FROM current WHERE CAST(name AS TEXT) GLOB '* ([0-9]*)'"
        return {name.decode(errors="replace") for (name,) in self._index.execute(query)}

    def alerts(self, line: Line) -> dict[str, Any]:
        """Returns each alert's probability, or None. A line that failed has no alerts."""
        values = line.columns.get("alerts")
        if "error" in line.columns or not isinstance(values, dict):
            return {}
        names = self.alert_questions if self.settings else values
        return {name: values.get(name) for name in names}

    def has_any(self, rows: Iterable[Row]) -> bool:
        """Returns whether one of these rows has a line, even if its other columns were edited."""
        requests = [row.identity.partition("-")[0] for row in rows]
        marks = ", ".join("?" * len(requests))
        query = f"SELECT 1 FROM current WHERE substr(key, 1, instr(key, '-') - 1) IN ({marks})"
        return bool(requests and self._index.execute(f"{query} LIMIT 1", requests).fetchall())

    def _entries(self, file_index: int, has_order: bool) -> Iterator[tuple[Any, ...]]:
        path, file = self._files[file_index]
        offset = 0
        for number, data in enumerate(file, 1):
            is_whole = data.endswith(b"\n")
            try:
                if not data.isspace():
                    place = (file_index, number, offset, len(data), zlib.crc32(data))
                    yield *self._describe(_parse(data), path), has_order, *place
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                # The last line may be partial. After a power cut, it may be all zeros.
                is_partial = not is_whole and data.startswith((b"{", b"\0"))
                if not (is_partial and isinstance(error, ValueError)):
                    raise BatchError(
                        f"{path}, line {number} is damaged, or was not written by a Tandem job."
                    ) from None
            if not is_whole:  # A running job may write the rest of the line at any moment.
                break
            offset += len(data)

    def _describe(self, columns: dict[str, Any], path: Path) -> tuple[Any, ...]:
        stamp = columns.get("tandem", {})
        check_version(int(stamp.get("version", FORMAT_VERSION)), path)
        name = get_cell(columns, self.settings.get("column", "source"))
        # A camera's lines belong to no row.
        key = stamp.get("row") or ascii((columns["source"], columns["start_s"]))
        return (
            str(key),
            int(stamp.get("revision", 0)),
            int(stamp["window"]) if "window" in stamp else None,
            int(stamp.get("windows", 1)),
            str(name).encode(errors="surrogatepass")[:1000],
            seconds(get_cell(columns, "start_s")),
            "error" in columns,
        )


@contextmanager
def current_lines(paths: Sequence[Path]) -> Iterator[CurrentLines]:
    """`paths` are the results of one job, or of several of its shards."""
    with ExitStack() as stack:
        try:
            index = stack.enter_context(closing(sqlite3.connect("")))  # "" is a temporary file.
            lines = CurrentLines(find_jobs(paths), index, stack)
        except OSError as error:
            raise BatchError(f"Cannot read {error.filename}: {error.strerror}.") from error
        except sqlite3.OperationalError as error:
            raise BatchError(
                f"Cannot sort the lines: {error}. Set TMPDIR to a folder with free space."
            ) from error
        yield lines


def _positions(job: StoredJob) -> Iterator[tuple[int, str]]:
    remedy = "Run the job's `tandem batch` command again, which repeats no finished row"
    if not job.order_file.exists():
        if "column" in job.settings:  # Cameras have no input, and so no order.
            log.warning(
                "%s is missing, so the lines are sorted by file and time, and rows without a line "
                "cannot be counted. %s",
                printable(str(job.order_file)),
                remedy,
            )
        return
    with job.order_file.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                position, key = line.split()
                yield int(position), key.decode()
            except ValueError:
                raise BatchError(f"{job.order_file}, line {number} is damaged. {remedy}.") from None


def _parse(line: bytes) -> Any:
    try:
        return from_json(line, cache_strings="keys")  # Much quicker than the json module.
    except ValueError:  # It refuses lone surrogates and huge integers.
        return json.loads(line.decode("utf-8-sig"), parse_int=str)


def seconds(time: object) -> float | None:
    """A row's own time is stored as it was written, such as `90,5` or `1:30.5`."""
    if time is None:
        return None
    try:
        parts = str(time).replace(",", ".").split(":")
        return sum(float(part) * 60.0**power for power, part in enumerate(reversed(parts)))
    except (ValueError, OverflowError):
        return None


def _with_own_times_renamed(columns: dict[str, Any]) -> dict[str, Any]:
    """Names the row's own times as a window's line does, so that each column has one meaning."""
    own = [name for name in ("start_s", "end_s") if f"input_{name}" not in columns]
    return {f"input_{name}" if name in own else name: value for name, value in columns.items()}
