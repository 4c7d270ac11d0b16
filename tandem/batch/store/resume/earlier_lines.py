"""Reads the lines of earlier runs. The results and errors files are the only record of progress."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.job import Job
from tandem.batch.store.row_status import Line
from tandem.batch.store.settings import check_version

_DAMAGED = "this line is damaged. Delete it, and its row will be done again."
_FROM_OTHER_TOOL = (
    "tandem batch did not write this. Choose another --output. "
    "To take over another tool's job, give its file to --skip-done."
)


class EarlierLines:
    """Keeps them in the table `lines`, whose columns are the fields of Line."""

    def __init__(self, database: sqlite3.Connection, job: Job) -> None:
        self._database, self._job = database, job
        self._size = 0
        database.execute(f"CREATE TABLE lines ({', '.join(Line._fields)})")
        database.execute("CREATE TABLE outdated (is_error, offset, PRIMARY KEY (is_error, offset))")

    def read(self, *, is_errors: bool) -> int:
        """Adds one file's lines. Returns its size, without a partial last line."""
        insert = f"INSERT INTO lines VALUES ({', '.join('?' * len(Line._fields))})"
        self._database.executemany(insert, self._lines_in(is_errors))
        self._database.execute("CREATE INDEX IF NOT EXISTS lines_by_key ON lines (key)")
        return self._size

    def forget_errors(self) -> None:
        self._database.execute("DELETE FROM lines WHERE is_error")

    def exist(self, *, with_windows: bool = False) -> bool:
        query = "SELECT 1 FROM lines WHERE NOT ? OR window IS NOT NULL"
        return self._database.execute(query, (with_windows,)).fetchone() is not None

    def of(self, key: str) -> list[Line]:
        """Leaves out the lines that are marked as outdated."""
        query = """SELECT * FROM lines WHERE key = ? AND NOT EXISTS
            (SELECT 1 FROM outdated WHERE is_error = lines.is_error AND offset = lines.offset)"""
        return list(map(Line._make, self._database.execute(query, (key,))))

    def columns_of(self, key: str) -> dict[str, Any]:
        line = self.of(key)[0]
        with self._path(line.is_error).open("rb") as file:
            file.seek(line.offset)
            return dict(exact_json.parse(file.readline().decode("utf-8-sig")))

    def mark_outdated(self, line: Line) -> None:
        self._database.execute("INSERT INTO outdated VALUES (?, ?)", (line.is_error, line.offset))

    def outdated_offsets(self, *, is_errors: bool) -> Iterator[int]:
        query = "SELECT offset FROM outdated WHERE is_error = ? ORDER BY offset"
        return (offset for [offset] in self._database.execute(query, (is_errors,)))

    def _path(self, is_errors: bool) -> Path:
        return self._job.errors_file if is_errors else self._job.results_file

    def _lines_in(self, is_errors: bool) -> Iterator[Line]:
        path, self._size = self._path(is_errors), 0
        try:
            if not path.is_file():
                return
            with path.open("rb") as file:
                for number, text in enumerate(file, 1):
                    try:
                        if not text.isspace():
                            yield _line(_parse(text), is_errors, self._size, path)
                    except ValueError:
                        # The last line may be partial. After a power cut, it may be all zeros.
                        if not text.endswith(b"\n") and text.startswith((b"{", b"\0")):
                            break
                        problem = _DAMAGED if self._size else _FROM_OTHER_TOOL
                        raise BatchError(f"{path}, line {number}: {problem}") from None
                    except (KeyError, TypeError):
                        raise BatchError(f"{path}, line {number}: {_FROM_OTHER_TOOL}") from None
                    self._size += len(text)
        except OSError as error:
            raise BatchError(f"Cannot read {path}: {error.strerror}.") from error


def _line(record: Any, is_error: bool, offset: int, path: Path) -> Line:
    stamp = record["tandem"]
    check_version(int(stamp["version"]), path)
    is_window, has_scene = "window" in stamp, "scene" in stamp
    return Line(
        key=str(stamp["row"]),
        is_error=is_error,
        offset=offset,
        revision=int(stamp.get("revision", 0)),
        window=int(stamp["window"]) if is_window else None,
        windows=int(stamp["windows"]) if is_window else 1,
        is_cut_short=record.get("finish_reason") == "length",
        is_warned=bool(stamp.get("warned")),
        files=to_json(stamp["files"]).decode() if stamp.get("files") else None,
        scene=int(stamp["scene"]) if has_scene else None,
        is_still=has_scene and record.get("skipped") == "still",
        alerts=json.dumps(record.get("alerts", {})) if has_scene and not is_error else None,
    )


def _parse(text: bytes) -> Any:
    try:
        return from_json(text, cache_strings="keys")  # Much quicker than the json module.
    except ValueError:
        # from_json refuses lone surrogates and huge integers, which a row's columns can hold.
        return json.loads(text.decode("utf-8-sig"), parse_int=_integer)


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) < 20 else digits
