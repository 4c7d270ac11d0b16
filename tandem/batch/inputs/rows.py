"""The rows of a job's input, and what each asks for."""

import hashlib
import json
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from os.path import isfile, lexists
from pathlib import Path
from typing import Any

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import (
    is_blank,
    near_misses,
    path_column,
    plain,
    require_column,
    spellings,
)
from tandem.batch.inputs.folder import media_in
from tandem.batch.inputs.manifest import read_manifest
from tandem_core.errors import InvalidMedia, InvalidRequest

_ROWS_TO_TELL_THE_COLUMN = 100
_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Row:
    columns: dict[str, Any]
    line: int  # In a folder, 0.
    path: str = ""
    prompt: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    fault: str = ""  # Why the row cannot be asked about.

    @property
    def question(self) -> str:
        """A digest of what the row asks. It is stored, so it can never change."""
        span = "faulty" if self.fault else f"{self.start_s}-{self.end_s}"
        return digest(f"{self.path}\0{self.prompt or ''}\0{span}")

    @property
    def identity(self) -> str:
        """Equal for rows with equal columns, in any order. It is stored too."""
        return f"{self.question}-{digest(_canonical(self.columns))}"

    def file(self, media_root: Path) -> Path:
        """The path as written if there is such a file, or else as another system would have it."""
        if self.fault:
            raise InvalidRequest(f"Line {self.line}: {self.fault}.")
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
    """The column that names the files, and the rows, which are read as they are taken."""
    if source.is_dir():
        name = column or "path"
        return name, (Row({name: path}, 0, path) for path in media_in(source))
    records = read_manifest(source, column, may_be_torn=is_old_output)
    if not (first := list(islice(records, _ROWS_TO_TELL_THE_COLUMN))):
        raise BatchError(f"{source} has no rows.")
    name = path_column([columns for _, columns in first], column, str(source))
    if not is_old_output:
        log.info("The files are in the column %s", printable(name))
        names = list(dict.fromkeys(key for _, columns in first for key in columns))
        _check_columns(names, prompt_name, str(source))
    return name, (_row(line, columns, name, prompt_name) for line, columns in chain(first, records))


def _check_columns(names: Sequence[str], prompt_name: str, file: str) -> None:
    is_prompt_chosen = plain(prompt_name) != "prompt"
    if is_prompt_chosen and prompt_name:
        require_column(names, prompt_name, file)
    for name, meant in near_misses(names):
        if meant != "prompt":
            log.warning("The column %r is not used. For seconds to use, call it %s", name, meant)
        elif not is_prompt_chosen:
            log.warning(
                "The column %r is not used. To ask it, call it prompt or give --prompt-column", name
            )


def _row(line: int, columns: dict[str, Any], path_name: str, prompt_name: str) -> Row:
    row = Row(columns, line)
    path, prompt, start, end = spellings(tuple(columns), path_name, prompt_name, "start_s", "end_s")
    try:
        row.path = _text(columns, path) or ""
        row.prompt = _text(columns, prompt) if prompt_name else None
        if start or end:
            row.start_s, row.end_s = _seconds(columns, start), _seconds(columns, end)
        if not row.path:
            raise ValueError(f"{path_name} is empty")
    except ValueError as error:
        row.fault = str(error)
    return row


def _text(columns: Mapping[str, Any], name: str | None) -> str | None:
    value = None if name is None else columns[name]
    if not isinstance(value, str | None):
        raise ValueError(f"{name} must be one value, not {_canonical(value)}")
    return None if is_blank(value) else str(value)


def _seconds(columns: Mapping[str, Any], name: str | None) -> float | None:
    if (text := _text(columns, name)) is None:
        return None
    if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", text):
        raise ValueError(
            f"{name} is {text!r}, which could be {text.replace(',', '')} or "
            f"{text.replace(',', '.')}. Write one of those"
        )
    number = unicodedata.normalize("NFKC", text).strip().removesuffix("s").rstrip()
    # Thousands are told from decimals by a space, or by both marks being there.
    number = re.sub(r"(?<=\d)( |,(?=.*\.)|\.(?=.*,))(?=\d{3}\b)", "", number)
    *larger, seconds = number.replace(",", ".").split(":")
    is_number = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", seconds)
    if not is_number or len(larger) > 2 or not all(map(str.isdecimal, larger)):
        raise ValueError(f"{name} is {text!r}. Give seconds from 0, such as 90.5 or 1:30.5")
    total = float(seconds) + sum(float(n) * 60.0**place for place, n in enumerate(larger[::-1], 1))
    if math.isinf(total):
        raise ValueError(f"{name} is too large")
    return total
