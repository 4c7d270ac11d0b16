"""Reads what a line means, for the formats that people watch or read.

A row may have its own column named `source`, `skipped` or `thumbnail`, so a name alone does not
say what a column holds.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tandem.batch.files.url import as_url, unsigned
from tandem.batch.inputs.cells import Named, files_in_cell
from tandem.batch.inputs.columns import get_cell, path_columns
from tandem.batch.inputs.file_columns import FileColumns
from tandem.batch.inputs.layouts import WEBDATASET
from tandem.export.column_types import as_text
from tandem.export.lines import CurrentLines, Line, seconds

CAPTIONED, STILL, FAILED = "captioned", "still", "failed"  # Other states are `skipped` values.
_URL = re.compile(r"(?<![\w+.-])[a-z][a-z\d+.-]+://[^\s\"<>]+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Entry:
    line: Line
    series: str  # The same for all windows of one row, or of one source of `tandem watch`.
    files: list[Named]
    is_watched: bool
    start_s: float | None
    end_s: float | None
    state: str
    answers: dict[str, str]
    cut: list[str]  # The answers that reached the token limit.
    alerts: dict[str, float | None]

    @property
    def name(self) -> str:
        """It has no secret. `tandem watch` keeps only the harmless part of a camera's query."""
        if self.is_watched and (url := as_url(self.identity)):
            return str(url) + "".join(self.identity.partition("?")[1:])
        return " + ".join(map(name_of, self.files))

    @property
    def identity(self) -> str:
        """Unlike the name, it tells `/get?id=1` from `/get?id=2`. It must not be shown."""
        return " + ".join(unsigned(file.path) or file.sha256 for file in self.files)

    @property
    def problem(self) -> str:
        """Why the line has no answer."""
        if self.state == FAILED:
            error = self.line.columns["error"]
            return as_text(error.get("message", error) if isinstance(error, dict) else error)
        is_gap = self.state not in (CAPTIONED, STILL)
        return as_text(self.line.columns.get("reason") or "") if is_gap else ""

    @property
    def warnings(self) -> list[str]:
        columns = self.line.columns
        if not (self.is_watched or columns["tandem"].get("warned")):
            return []
        return list(map(as_text, columns.get("media_warnings", columns.get("warnings")) or ()))


def read_entries(lines: CurrentLines) -> Iterator[Entry]:
    files_of = _file_finder(lines)
    for line in lines.by_row():
        columns = line.columns
        row = columns.get("tandem", {}).get("row")
        reasons = {} if "error" in columns else lines.finish_reasons(line)
        yield Entry(
            line,
            series=as_text(row or columns["source"]),
            files=files_of(columns) if row else [Named(as_text(columns["source"]))],
            is_watched=not row,
            start_s=_number(get_cell(columns, "start_s")),
            end_s=_number(get_cell(columns, "end_s")),
            state=_state(columns),
            answers={name: as_text(columns[name]) for name in reasons if name in columns},
            cut=[name for name, reason in reasons.items() if reason == "length"],
            alerts={name: _number(value) for name, value in lines.alerts(line).items()},
        )


def name_of(file: Named) -> str:
    return str(as_url(file.path) or file.path) or f"sha256 {file.sha256[:12]}"


def without_secrets(text: str) -> str:
    """Removes the password and the query of each URL."""
    if "://" not in text:
        return text
    return _URL.sub(lambda url: str(as_url(url[0])), str(as_url(text) or text))


def _file_finder(lines: CurrentLines) -> Callable[[dict[str, Any]], list[Named]]:
    saved = lines.jobs[0].saved
    # In a tar, --column names a member's suffix.
    column = "path" if saved and saved.input_layout == WEBDATASET else lines.settings.get("column")
    chosen, detected = (FileColumns(column or "", is_detected=each) for each in (False, True))

    def files_of(columns: dict[str, Any]) -> list[Named]:
        try:
            if column is None:
                return files_in_cell(next((columns[n] for n in path_columns([columns])), None))
            # A job that detected the column `image` also sent each row's `video`.
            files = chosen.files_of(columns)
            sent = len(columns["tandem"].get("files", ()))
            return files if len(files) >= max(sent, 1) else detected.files_of(columns)
        except ValueError:  # Such a row has failed, and its error says why.
            return []

    return files_of


def _state(columns: dict[str, Any]) -> str:
    if "error" in columns:
        return FAILED
    return CAPTIONED if "finish_reason" in columns else as_text(columns.get("skipped") or CAPTIONED)


def _number(value: object) -> float | None:
    number = seconds(value)
    return number if number is not None and 0 <= number < math.inf else None
