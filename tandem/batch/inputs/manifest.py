"""Reads a manifest, which is a JSONL or CSV file, one record at a time."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from tandem.batch import exact_json
from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import is_media_name
from tandem.batch.inputs.csv_header import find_header

Record = tuple[int, dict[str, Any]]  # The line number and the columns.

_HEAD_LINES = 100
_MAX_DEPTH = 200  # Storing and writing a row are recursive, and fail at about 500 levels.
_MAX_LINES_IN_WARNING = 10
_UNDECODED = re.compile("[\udc80-\udcff]")  # What "surrogateescape" makes of invalid bytes.

log = logging.getLogger(__name__)


def read_manifest(path: Path, column: str | None, may_be_truncated: bool) -> Iterator[Record]:
    """Detects the format from the content, because a pipe has no suffix.

    With `may_be_truncated`, a last JSON line that was only partly written is ignored.
    """
    try:
        with path.open("rb") as stream:
            encoding = json.detect_encoding(stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
            lines = _checked_lines(text, path, may_be_truncated)
            head = list(islice(lines, _HEAD_LINES))
            opening = "".join(head).lstrip()
            if re.match(r"\[\s*[\]{\"]", opening):
                raise BatchError(
                    f"{path} is one JSON array. Give each row a line of its own: jq -c '.[]' FILE"
                )
            # A list may start with a file that Windows has named, such as {1B2C-3D}.jpg.
            if re.match(r"\{(?![\w-]+\})", opening) or path.suffix.lower() in (".jsonl", ".ndjson"):
                yield from _json_records(chain(head, lines), path)
            elif opening:
                yield from _csv_records(head, lines, path, column)
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise BatchError(f"{path} is not text ({error}). Save it as CSV in UTF-8.") from error


def _checked_lines(lines: Iterable[str], path: Path, may_be_truncated: bool) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if may_be_truncated and line.startswith("{") and not line.endswith(("\n", "\r")):
            try:
                exact_json.parse(line)
            except ValueError:
                return
        if not line.isascii() and _UNDECODED.search(line):
            raise BatchError(f"{path}, line {number}: this is not UTF-8. Save it as text in UTF-8.")
        yield line.removeprefix("\ufeff")  # Concatenated files can each start with a BOM.


def _json_records(lines: Iterable[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        try:
            record = exact_json.parse(line)
            if not isinstance(record, dict):
                raise ValueError("it has no braces")
        except (ValueError, RecursionError) as error:
            cause = re.sub(r": line \d+ column \d+ \((.*)\)", r", \1", str(error))
            message = f"{path}, line {number}: this is not a JSON object: {cause}."
            raise BatchError(message) from None
        if _is_too_deep(record):
            raise BatchError(f"{path}, line {number}: it is nested over {_MAX_DEPTH} levels deep.")
        yield number, record


def _is_too_deep(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(_MAX_DEPTH):
        values = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True


def _csv_records(
    head: list[str], rest: Iterable[str], path: Path, column: str | None
) -> Iterator[Record]:
    header = find_header(head, path, column)
    delimiter, header_lines = header.delimiter, header.number
    names = [name.strip() for name in header.cells]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BatchError(f"{path}, line {header_lines}: two columns are called {twice[0]!r}.")
    body = chain(head[header_lines:], rest)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = header_lines + 1
    suspicious_lines: list[int] = []
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
            is_multiline = header_lines + reader.line_num > number
            if is_multiline and any(_contains_a_row(cell, delimiter, len(names)) for cell in cells):
                suspicious_lines.append(number)
            if any(map(str.strip, cells)) and cells != header.cells:  # Skip a repeated header.
                yield number, _by_column(names, cells)
            number = header_lines + reader.line_num + 1
    except csv.Error as error:
        advice = (
            f'A cell with a quote or {delimiter!r} in it must be in quotes, such as "a ""b"", c"'
        )
        if "field limit" in str(error):
            advice = "Is a quote left open? For a cell of that length, use JSONL"
        raise BatchError(f"{path}, line {number}: {error}. {advice}.") from None
    if suspicious_lines:
        log.warning(
            "%s, line %s: a quoted cell runs on over what looks like other rows, and those get no "
            "caption. Is there a stray quote? Such cells in all: %d",
            printable(str(path)),
            ", ".join(map(str, suspicious_lines[:_MAX_LINES_IN_WARNING])),
            len(suspicious_lines),
        )


def _by_column(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """A column without a name is called `column_N`, and is left out where it is empty."""
    pairs = enumerate(zip_longest(names, cells[: len(names)], fillvalue=""), 1)
    return {name or f"column_{place}": value for place, (name, value) in pairs if name or value}


def _contains_a_row(cell: str, delimiter: str, width: int) -> bool:
    """Whether a cell seems to contain other rows, as happens after an unclosed quote."""

    def is_row(line: str) -> bool:
        cells = line.split(delimiter)
        is_prose = f"{delimiter} " in line  # In a sentence, a space follows each comma.
        return any(map(is_media_name, cells)) or (len(cells) == width > 1 and not is_prose)

    lines = cell.splitlines()
    return len(lines) > 1 and any(map(is_row, lines))
