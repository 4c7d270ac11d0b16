"""Finds a CSV file's delimiter and header, below any titles."""

import csv
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import isfile
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import is_media_name, is_path_column, plain

# A tab comes first so that, in a list of one column, a comma is part of a file's name.
_DELIMITERS = "\t,;|"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Line:
    delimiter: str
    number: int  # Its last, if a cell spans several.
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet pads a title with."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def has_media(self) -> bool:
        return any(map(is_media_name, self.cells))


def find_header(head: Sequence[str], path: Path, column: str | None) -> Line:
    """A bare list, as `find` prints it, is given a header on line 0."""
    readings = {delimiter: _read(head, delimiter) for delimiter in _DELIMITERS}
    lines = [line for reading in readings.values() for line in reading]
    first_file = min((line.number for line in lines if line.has_media), default=len(head) + 1)
    # With no name that looks like media, the last line stands for the rows.
    samples = [line for line in lines if line.number == first_file and line.has_media] or [
        reading[-1] for reading in readings.values() if reading
    ]
    row_delimiters = {line.delimiter for line in samples if len(line.cells) > 1}

    def is_split_like_rows(line: Line) -> bool:
        is_numbered = line.cells[0].strip().isdecimal() and not _has_known_name(line, column)
        return line.width > 1 and line.delimiter in row_delimiters and not is_numbered

    def rank(line: Line) -> tuple[bool, bool, int, int]:
        """Of equals the first wins, since the others are rows."""
        return is_split_like_rows(line), _has_known_name(line, column), line.width, -line.number

    above = [line for line in lines if line.number < first_file]
    candidates = [x for x in above if is_split_like_rows(x) or _has_known_name(x, column)]
    if not candidates:
        is_table = any(r and all(len(line.cells) > 1 for line in r) for r in readings.values())
        if is_table and not isfile(path.parent / head[0].strip()):  # noqa: PTH113
            raise BatchError(f"{path} has no header. Add a first line that names its columns.")
        return Line("\t", 0, [column or "path"])
    header = max(candidates, key=rank)
    if titles := [x.number for x in readings[header.delimiter] if x.number < header.number]:
        log.warning(
            "%s: the header is line %d. Lines passed over as titles: %s",
            printable(str(path)),
            header.number,
            ", ".join(map(str, titles)),
        )
    return header


def _read(head: Sequence[str], delimiter: str) -> list[Line]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    try:
        return [Line(delimiter, reader.line_num, c) for c in reader if any(map(str.strip, c))]
    except csv.Error:
        return []


def _has_known_name(line: Line, column: str | None) -> bool:
    names = [plain(cell) for cell in line.cells]
    if column and plain(column) in names:
        return True
    if line.width == 1:
        return is_path_column(names[0])
    # A row may say "video" too, but its number gives it away.
    return not names[0].isdecimal() and any(
        is_path_column(name) or name in ("prompt", "start_s", "end_s") for name in names
    )
