"""Chooses the columns that hold a job's files, and takes each row's files from them."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.files.url import as_url
from tandem.batch.inputs.cells import Named, files_in_cell
from tandem.batch.inputs.columns import (
    column_names,
    find_columns,
    get_cell,
    is_media_column,
    is_path_column,
    names_a_file,
    normalize,
    path_columns,
    require_column,
)
from tandem.batch.inputs.formats.types import Record

_PLAIN_KIND = re.compile(r"(image|video)s?")
_KIND = re.compile(r"(image|video)s?(_?(path|file|file_?name|ur[il])s?)?")

log = logging.getLogger(__name__)


def choose(records: Sequence[Record], wanted: str | None, file: str) -> str:
    """Returns the name of the column, or several names with commas between them."""
    rows = [record.columns for record in records]
    names = column_names(rows)
    if wanted is not None:
        if find_columns(tuple(names), wanted) == (None,):
            for name in wanted.split(","):
                require_column(names, name.strip(), file)
        return wanted

    files = {name: [_files_if_any(get_cell(row, name)) for row in rows] for name in names}
    inside = {digest for record in records for digest in record.embedded or ()}
    found = [n for n in names if any(f.sha256 in inside for cell in files[n] for f in cell)]
    if not found:
        if len(found := path_columns(rows)) == 1:
            return found[0]
        more = [n for n in names if any(map(_has_media_suffix, files[n])) and n not in found]
        more = more or [n for n in names if any(map(_has_url, files[n])) and not found]
        found += [name for name in more if is_media_column(name)] or ([] if found else more)
    elif len(found) > 1:
        found = [name for name in found if is_media_column(name)] or found
    if len(found) == 1:
        return found[0]
    by_row = zip(*(files[name] for name in found), strict=True)
    never_together = all(sum(map(bool, cells)) <= 1 for cells in by_row)
    pattern = _KIND if never_together else _PLAIN_KIND
    if found and all(pattern.fullmatch(normalize(name)) for name in found):
        return ",".join(sorted(found, key=normalize))
    shown = ", ".join(map(repr, found or names))
    raise BatchError(f"Which column of {file} names the files: {shown}? Choose with --column.")


def are_kinds(column: str) -> bool:
    """Whether the names are such as `image` and `videos`, of which a row may have any."""
    return all(_KIND.fullmatch(normalize(name)) for name in column.split(","))


class FileColumns:
    def __init__(self, column: str, *, is_detected: bool) -> None:
        self._column = column
        self._has_others = is_detected and are_kinds(column)
        self._warned: set[str] = set()

    def files_of(self, columns: Mapping[str, Any]) -> list[Named]:
        """Raises a ValueError if a cell is invalid."""
        own, others = _spellings(tuple(columns), self._column, self._has_others)
        if others := tuple(name for name in others if has_files(columns[name])):
            # Stored jobs caption only the one path, even if its row has other files too.
            if not (is_path_column(self._column) and any(_files_if_any(columns[n]) for n in own)):
                own = tuple(sorted(own + others, key=normalize))
            else:
                self._warn_of(others)
        files: list[Named] = []
        for name in own:
            try:
                files += files_in_cell(columns[name])
            except ValueError as error:
                raise ValueError(f"{name} {error}") from None
        return files

    def _warn_of(self, unused: Sequence[str]) -> None:
        for name in set(unused) - self._warned:
            self._warned.add(name)
            advice = f"To send both, give --column {normalize(self._column)},{normalize(name)}"
            log.warning("The column %r is not used beside %r. %s", name, self._column, advice)


@lru_cache(1024)
def _spellings(
    names: tuple[str, ...], column: str, has_others: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The row's names for the chosen columns, and its other columns of images and videos."""
    own = tuple(filter(None, find_columns(names, column)))
    own = own or tuple(filter(None, find_columns(names, *column.split(","))))
    return own, tuple(name for name in names if has_others and are_kinds(name) and name not in own)


def _files_if_any(cell: Any) -> list[Named]:
    with suppress(ValueError):
        return files_in_cell(cell)
    return []


def has_files(cell: Any) -> bool:
    files = _files_if_any(cell)
    return _has_media_suffix(files) or _has_url(files) or any(file.sha256 for file in files)


def _has_media_suffix(files: Sequence[Named]) -> bool:
    return any(names_a_file(str(as_url(file.path) or file.path)) for file in files)


def _has_url(files: Sequence[Named]) -> bool:
    return any(as_url(file.path) for file in files)
