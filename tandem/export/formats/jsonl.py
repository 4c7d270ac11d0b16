"""Writes JSONL, with numbers exactly as they are stored."""

from typing import BinaryIO

from tandem.batch import exact_json
from tandem.export.lines import CurrentLines
from tandem.export.options import Options
from tandem.export.table import Table


def write(lines: CurrentLines, file: BinaryIO, options: Options) -> None:
    for rows in Table(lines).batches():
        file.writelines(map(exact_json.as_line, rows))
