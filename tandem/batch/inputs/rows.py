"""Turns a job's input into rows. A row is what one request is about: files, a prompt and times."""

import hashlib
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from tandem.batch.errors import BatchError, printable
from tandem.batch.files.locations import Location
from tandem.batch.files.types import FileRef
from tandem.batch.files.url import unsigned
from tandem.batch.inputs import file_columns
from tandem.batch.inputs.cells import Named
from tandem.batch.inputs.columns import check_columns, find_columns, get_cell, is_blank
from tandem.batch.inputs.file_columns import FileColumns, are_kinds
from tandem.batch.inputs.formats.json_lines import KEY_ADVICE
from tandem.batch.inputs.formats.streams import STDIN
from tandem.batch.inputs.formats.types import Record
from tandem.batch.inputs.layouts import FILES, open_source

_SAMPLED_ROWS = 100  # The first rows, from which the path column is chosen.
_sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Row:
    columns: dict[str, Any]
    line: int  # In a format without lines, the row's number. 0 if the input is media files.
    path: str = ""  # For the key, for --shard and for messages. The job reads `files`.
    prompt: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    error: str = ""  # Set if one of the row's values is invalid.
    files: tuple[FileRef, ...] = ()

    @property
    def identity(self) -> str:
        """A hash of the request, and a hash of all columns. Jobs store it, so never change it."""
        times = "faulty" if self.error else f"{self.start_s}-{self.end_s}"
        request = f"{self.path}\0{self.prompt or ''}\0{times}"
        return f"{digest(request)}-{digest(_sorted_json(self.columns))}"


@dataclass(frozen=True, slots=True)
class Begun:
    """How the earlier runs of a job read its input."""

    column: str
    # None if the first release began the job. It read any folder as files, and one path in a row.
    layout: str | None


@dataclass(frozen=True, slots=True)
class Input:
    column: str  # The column with the files, or several with commas between them.
    layout: str | None
    rows: Iterator[Row]  # It reads them lazily.


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def read_rows(
    source: Location,
    column: str | None,
    prompt_name: str = "prompt",
    *,
    is_old_output: bool = False,
) -> tuple[str, Iterator[Row]]:
    found = read_input(source, column, prompt_name, is_old_output=is_old_output)
    return found.column, found.rows


def read_input(
    source: Location,
    column: str | None,
    prompt_name: str,
    *,
    begun: Begun | None = None,
    is_old_output: bool = False,
) -> Input:
    layout = (begun.layout or FILES) if begun else None
    opened = open_source(source, column, layout, may_be_truncated=is_old_output)
    shown = "Standard input" if source == STDIN else str(source)
    if not (first := list(islice(opened.records, _SAMPLED_ROWS))):
        raise BatchError(f"{shown} has no rows.")
    name, is_detected = opened.column or column or first[0].column, False
    if not (opened.column or first[0].column) or name is None:
        if begun is None:  # The first release took such a file as one row.
            _refuse_one_object(first, shown)
        name, is_detected = file_columns.choose(first, column, shown), column is None
        # Other first rows may have videos where the job's first run saw only images.
        if is_detected and begun and begun.layout and are_kinds(f"{name},{begun.column}"):
            name = begun.column
    if first[0].line and not is_old_output:
        log.info("The files are in the column %s", printable(first[0].column or name))
        check_columns([record.columns for record in first], prompt_name, shown)
    has_one_path = begun is not None and begun.layout is None
    maker = RowMaker(
        name, FileColumns(name, is_detected=is_detected or is_old_output), prompt_name, has_one_path
    )
    rows = map(maker.row, chain(first, opened.records))
    return Input(name, None if has_one_path else opened.layout, rows)


def _refuse_one_object(records: list[Record], shown: str) -> None:
    """Such a file would be one row, and its error would not name the cause."""
    [record, *others] = records
    if others or record.embedded is not None:
        return
    values = record.columns.values()
    if values and all(isinstance(value, dict) and "0" in value for value in values):
        raise BatchError(f"{shown} has columns, not rows. In pandas, use orient='records'.")
    is_table = any(
        isinstance(value, list) and value and isinstance(value[0], dict) for value in values
    )
    if is_table and not any(map(file_columns.has_files, values)):
        raise BatchError(f"{shown} is one JSON object, not a list of rows. {KEY_ADVICE}.")


@dataclass(frozen=True, slots=True)
class RowMaker:
    column: str
    file_columns: FileColumns
    prompt_name: str
    has_one_path: bool

    def row(self, record: Record) -> Row:
        row, columns = Row(record.columns, record.line), record.columns
        wanted = self.column, self.prompt_name, "start_s", "end_s"
        path, prompt, start, end = find_columns(tuple(columns), *wanted)
        try:
            # The order of these steps decides what a faulty row's identity has.
            if self.has_one_path and not record.column:
                row.path = _one_path(columns, path)
                files: list[FileRef] = [row.path]
            else:
                row.path, files = self._files(record)
            if record.line:
                row.prompt = _text(columns, prompt) if self.prompt_name else None
            if record.line and (start or end):
                row.start_s, row.end_s = _seconds(columns, start), _seconds(columns, end)
            if not row.path or record.error:
                raise ValueError(record.error or f"{self.column} is empty")
            row.files = tuple(files)
        except ValueError as error:
            row.error = f"{error} (in {record.origin})" if record.origin else str(error)
        return row

    def _files(self, record: Record) -> tuple[str, list[FileRef]]:
        if record.column:
            cell = record.columns[record.column]
            named = [Named(path) for path in (cell if isinstance(cell, list) else [cell])]
        else:
            named = self.file_columns.files_of(record.columns)
        inside = record.embedded or {}
        paths = [unsigned(file.path) or _name_of_bytes(file, record.columns) for file in named]
        return " + ".join(paths), [inside.get(f.sha256 or f.path, f.path) for f in named]


def _name_of_bytes(file: Named, columns: Mapping[str, Any]) -> str:
    """The row's place is not used, so that rows can be reordered or put in other shards."""
    row_id = get_cell(columns, "id")
    return f"id {row_id}" if isinstance(row_id, str) else f"sha256 {file.sha256}"


def _one_path(columns: Mapping[str, Any], name: str | None) -> str:
    if name and isinstance(columns[name], list | dict):
        raise ValueError(
            f"{name} must be one path, because an older release began this job. Give "
            "--retry-failed. With --shard, give the results to --skip-done in a new job"
        )
    return _text(columns, name) or ""


def _text(columns: Mapping[str, Any], name: str | None) -> str | None:
    value = None if name is None else columns[name]
    if not isinstance(value, str | None):
        raise ValueError(f"{name} must be one value, not {_sorted_json(value)}")
    return None if is_blank(value) else str(value)


def _seconds(columns: Mapping[str, Any], name: str | None) -> float | None:
    """Parses a time as people and spreadsheets write it: 90.5, 90,5, 1 234,5 s or 1:30.5."""
    if (text := _text(columns, name)) is None:
        return None
    if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", text):
        raise ValueError(
            f"{name} is {text!r}, which could be {text.replace(',', '')} or "
            f"{text.replace(',', '.')}. Write one of those"
        )
    number = unicodedata.normalize("NFKC", text).strip().removesuffix("s").rstrip()
    # Remove thousands separators: a space, or the first mark if there are both "," and ".".
    number = re.sub(r"(?<=\d)( |,(?=.*\.)|\.(?=.*,))(?=\d{3}\b)", "", number)
    *larger, seconds = number.replace(",", ".").split(":")
    is_number = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", seconds)
    if not is_number or len(larger) > 2 or not all(map(str.isdecimal, larger)):
        raise ValueError(f"{name} is {text!r}. Give seconds from 0, such as 90.5 or 1:30.5")
    hours, minutes = ["0", "0", *larger][-2:]
    total = float(seconds) + (60 * float(minutes) + 3600 * float(hours))
    if math.isinf(total):
        raise ValueError(f"{name} is too large")
    return total
