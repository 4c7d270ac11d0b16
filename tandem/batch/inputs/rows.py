"""Turns a job's input into rows. A row is one file to caption, with its prompt and times."""

import hashlib
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from os.path import isfile, lexists
from pathlib import Path
from typing import Any

from tandem.batch.errors import BatchError, printable
from tandem.batch.files.types import FileRef
from tandem.batch.inputs.columns import check_columns, choose_path_column, find_columns, is_blank
from tandem.batch.inputs.folder import media_in
from tandem.batch.inputs.manifest import read_manifest
from tandem_core.errors import InvalidMedia, InvalidRequest

_SAMPLED_ROWS = 100  # The first rows, from which the path column is chosen.
_sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Row:
    columns: dict[str, Any]
    line: int  # The line in the manifest, or 0 if the input is a folder.
    path: str = ""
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

    def file(self, media_root: Path) -> Path:
        """Finds the file, even if the path has Windows' backslashes or another Unicode form."""
        if self.error:
            raise InvalidRequest(f"Line {self.line}: {self.error}.")
        portable = self.path.strip().replace("\\", "/")
        composed, decomposed = (unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))
        for spelling in (self.path, portable, composed, decomposed):
            if isfile(file := media_root / spelling):  # noqa: PTH113 (Path.is_file can raise)
                return file
        cause = "is not a regular file" if lexists(media_root / portable) else "does not exist"
        raise InvalidMedia(f"{media_root / portable} {cause}.")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def read_rows(
    source: Path, column: str | None, prompt_name: str = "prompt", *, is_old_output: bool = False
) -> tuple[str, Iterator[Row]]:
    """Returns the name of the path column, and an iterator that reads the rows lazily."""
    if source.is_dir():
        name = column or "path"
        return name, (Row({name: path}, 0, path, files=(path,)) for path in media_in(source))
    records = read_manifest(source, column, may_be_truncated=is_old_output)
    if not (first := list(islice(records, _SAMPLED_ROWS))):
        raise BatchError(f"{source} has no rows.")
    sample = [columns for _, columns in first]
    name = choose_path_column(sample, column, str(source))
    if not is_old_output:
        log.info("The files are in the column %s", printable(name))
        check_columns(sample, prompt_name, str(source))
    return name, (_row(line, columns, name, prompt_name) for line, columns in chain(first, records))


def _row(line: int, columns: dict[str, Any], path_name: str, prompt_name: str) -> Row:
    row = Row(columns, line)
    names = tuple(columns)
    path, prompt, start, end = find_columns(names, path_name, prompt_name, "start_s", "end_s")
    try:
        row.path = _text(columns, path) or ""
        row.prompt = _text(columns, prompt) if prompt_name else None
        if start or end:
            row.start_s, row.end_s = _seconds(columns, start), _seconds(columns, end)
        if not row.path:
            raise ValueError(f"{path_name} is empty")
        row.files = (row.path,)
    except ValueError as error:
        row.error = str(error)
    return row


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
