"""Reads a folder in Hugging Face's layout, where a metadata file describes the files beside it."""

import logging
import posixpath
import re
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from tandem.batch.errors import printable
from tandem.batch.files.url import as_url
from tandem.batch.inputs.cells import files_in_cell
from tandem.batch.inputs.columns import find_columns, normalize
from tandem.batch.inputs.formats.detect import read_file
from tandem.batch.inputs.formats.types import InputFile, Record

NAME = re.compile(r"(^|/)metadata\.(jsonl|csv|parquet)$")
_FILE_COLUMN = re.compile(r"(.+_)?file_names?")

log = logging.getLogger(__name__)


def usable(files: Sequence[InputFile]) -> tuple[list[InputFile], list[str]]:
    """Returns one metadata file for each folder, and the columns that name their files."""
    by_folder: dict[str, InputFile] = {}
    columns: dict[str, str] = {}
    for file in files:
        with closing(read_file(file)) as records:
            names = [name for record in islice(records, 1) for name in record.columns]
        own = [name for name in names if _FILE_COLUMN.fullmatch(normalize(name))]
        if file.column:
            own = list(filter(None, find_columns(tuple(names), *file.column.split(","))))
        if not own:
            _warn(f"{file} is not used, because it has no column {file.column or 'file_name'}")
        elif (first := by_folder.setdefault(posixpath.dirname(file.name), file)) is not file:
            _warn(f"{file} is not used, because {first.name} is")
        else:
            columns |= {normalize(name): name for name in own}
    return list(by_folder.values()), list(columns.values())


def read(files: Sequence[InputFile], columns: list[str], media: Iterable[str]) -> Iterator[Record]:
    """A path is made relative to the whole folder, so that train/1.jpg differs from test/1.jpg."""
    listed = array("q")
    for file in files:
        folder = posixpath.dirname(file.name)
        for record in read_file(file):
            for name in filter(None, find_columns(tuple(record.columns), *columns)):
                with suppress(ValueError):  # The row reports its invalid cell.
                    cell = record.columns[name]
                    paths = [_joined(folder, each.path) for each in files_in_cell(cell)]
                    listed.extend(hash(_plain(path)) for path in paths)
                    if folder and paths:
                        is_one = isinstance(cell, str) and paths == [_joined(folder, cell)]
                        record.columns[name] = paths[0] if is_one else paths
            record.origin = file.name
            yield record
    _warn_of_unlisted(listed, media)


def _warn_of_unlisted(listed: Any, media: Iterable[str]) -> None:
    import numpy as np

    np.frombuffer(listed, np.int64).sort()  # `sorted` would take five times the memory.
    count, first = 0, ""
    for name in media:
        at = bisect_left(listed, wanted := hash(_plain(name)))
        if at == len(listed) or listed[at] != wanted:
            count, first = count + 1, first or name
    if count:
        _warn(f"Files skipped, because no metadata file names them: {count}, such as {first}")


def _joined(folder: str, path: str) -> str:
    return path if as_url(path) else posixpath.join(folder, path)


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def _warn(message: str) -> None:
    log.warning("%s", printable(message))
