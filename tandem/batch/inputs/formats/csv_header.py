"""Finds a CSV file's delimiter and its header line, which may be below some title lines.

`csv.Sniffer` does not skip titles, and in a plain list of files it takes a letter as the delimiter.
"""

import csv
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from tandem.batch.errors import BatchError, printable
from tandem.batch.files import locations
from tandem.batch.inputs.cells import is_written_list
from tandem.batch.inputs.columns import (
    is_media_column,
    is_media_name,
    is_path_column,
    is_pdf_name,
    names_a_file,
    normalize,
)
from tandem.batch.inputs.formats.types import InputFile

# Ties go to the tab, so that a file with one column can have commas in its file names.
_DELIMITERS = "\t,;|"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Line:
    delimiter: str
    number: int  # If a quoted cell spans several lines, the number of the last one.
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that a spreadsheet adds after a title."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())


def find_header(head: Sequence[str], file: InputFile) -> Line:
    """`head` is the file's first lines. A plain list of files gets a made-up header, on line 0."""
    column = file.column
    parsed = {delimiter: _parse(head, delimiter) for delimiter in _DELIMITERS}
    lines = [line for table in parsed.values() for line in table]

    # The first line that names a media file is a data row, so the header is above it.
    # If no line names one, the last line serves as the example of a data row.
    with_media = [line for line in lines if any(map(is_media_name, line.cells))]
    with_media = with_media or [line for line in lines if any(map(is_pdf_name, line.cells))]
    with_media = with_media or [line for line in lines if any(map(_lists_media, line.cells))]
    if with_media:
        first_row = min(line.number for line in with_media)
        examples = [line for line in with_media if line.number == first_row]
        lines = [line for line in lines if line.number < first_row]
    else:
        examples = [table[-1] for table in parsed.values() if table]
    row_delimiters = {line.delimiter for line in examples if len(line.cells) > 1}

    def is_split_like_rows(line: Line) -> bool:
        is_numbered = line.cells[0].strip().isdecimal() and not _has_known_name(line, column)
        return line.width > 1 and line.delimiter in row_delimiters and not is_numbered

    def rank(line: Line) -> tuple[bool, bool, int, int]:
        """If lines are otherwise equal, the first is the header and the others are data rows."""
        return is_split_like_rows(line), _has_known_name(line, column), line.width, -line.number

    headers = [line for line in lines if is_split_like_rows(line) or _has_known_name(line, column)]
    if not headers and len(head) > 1 and _heads_urls_or_lists(head[0].strip(), parsed["\t"][1:]):
        return Line(",", 1, [head[0].strip()])
    if not headers:
        is_table = any(all(len(row.cells) > 1 for row in rows) for rows in parsed.values() if rows)
        # Commas in file names can look like columns. If line 1 names a real file, it is a list.
        if is_table and not locations.is_file(file.location.parent / head[0].strip()):
            raise BatchError(f"{file} has no header. Add a first line that names its columns.")
        return Line("\t", 0, [column or "path"])
    header = max(headers, key=rank)
    if titles := [line.number for line in parsed[header.delimiter] if line.number < header.number]:
        log.warning(
            "%s: the header is line %d. Lines skipped as titles: %s",
            printable(str(file)),
            header.number,
            ", ".join(map(str, titles)),
        )
    return header


def _parse(head: Sequence[str], delimiter: str) -> list[Line]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    try:
        return [Line(delimiter, reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error:
        return []


def _lists_media(cell: str) -> bool:
    return is_written_list(cell) and names_a_file(cell.rstrip(" ])'\","))


def _heads_urls_or_lists(name: str, rows: Sequence[Line]) -> bool:
    """Above plain paths, a word such as `videos` stays a row, as it is in stored jobs."""
    cells = [row.cells[0] for row in rows]
    return is_media_column(name) and any(_lists_media(cell) or "://" in cell for cell in cells)


def _has_known_name(line: Line, column: str | None) -> bool:
    names = [normalize(cell) for cell in line.cells]
    if column and normalize(column) in names:
        return True
    if line.width == 1:
        return is_path_column(names[0])
    # A data row may contain the word "video" too, but a header does not start with a number.
    return not names[0].isdecimal() and any(
        is_path_column(name) or name in ("prompt", "start_s", "end_s") for name in names
    )
