"""Writes CSV that is safe to open in a spreadsheet."""

import codecs
import re
from collections.abc import Iterable
from typing import BinaryIO

from tandem.export.column_types import as_text
from tandem.export.lines import CurrentLines
from tandem.export.options import Options
from tandem.export.table import Table

# Some spreadsheets skip invisible characters before a sign, or take its full-width form.
_FORMULA = re.compile(
    r"[\t\r]|[\s\x00-\x1f\u200b-\u200f\u2060\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]"
)
_NEGATIVE_NUMBER = re.compile(r"-(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# Spreadsheets can split at semicolons and tabs too, and the csv module would not quote those.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write(lines: CurrentLines, file: BinaryIO, options: Options) -> None:
    table = Table(lines)
    file.write(codecs.BOM_UTF8)  # Without it, Excel does not read the file as UTF-8.
    file.write(_record(table.columns))
    for rows in table.batches():
        file.writelines(_record(map(row.get, table.columns)) for row in rows)


def _record(values: Iterable[object]) -> bytes:
    return (",".join(map(_cell, values)) + "\r\n").encode(errors="backslashreplace")


def _cell(value: object) -> str:
    text = "" if value is None else as_text(value)
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
