"""Reads CSV, or a plain list of files."""

import csv
import logging
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import is_media_name
from tandem.batch.inputs.formats.csv_header import find_header
from tandem.batch.inputs.formats.streams import Stream, check_text
from tandem.batch.inputs.formats.types import InputFile, Record

_HEAD_LINES = 100
_MAX_LINES_IN_WARNING = 10

log = logging.getLogger(__name__)


def read(file: InputFile, stream: Stream) -> Iterator[Record]:
    rest = _lines(file, stream)
    if not "".join(head := list(islice(rest, _HEAD_LINES))).strip():
        return
    header = find_header(head, file)
    delimiter, header_lines = header.delimiter, header.number
    names = [name.strip() for name in header.cells]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BatchError(f"{file}, line {header_lines}: two columns are called {twice[0]!r}.")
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
                yield Record(number, _by_column(names, cells))
            number = header_lines + reader.line_num + 1
    except csv.Error as error:
        advice = (
            f'A cell with a quote or {delimiter!r} in it must be in quotes, such as "a ""b"", c"'
        )
        if "field limit" in str(error):
            advice = "Is a quote left open? For a cell of that length, use JSONL"
        raise BatchError(f"{file}, line {number}: {error}. {advice}.") from None
    if suspicious_lines:
        log.warning(
            "%s, line %s: a quoted cell runs on over what looks like other rows, and those get no "
            "caption. Is there a stray quote? Such cells in all: %d",
            printable(str(file)),
            ", ".join(map(str, suspicious_lines[:_MAX_LINES_IN_WARNING])),
            len(suspicious_lines),
        )


def _lines(file: InputFile, stream: Stream) -> Iterator[str]:
    for number, line in enumerate(stream.text, 1):
        check_text(line, file, number)
        yield line.removeprefix("\ufeff")  # Concatenated files can each start with a BOM.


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
