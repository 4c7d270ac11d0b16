"""Reads a Parquet file's rows. A cell that holds a file is replaced by the file's hash and size.

pyarrow holds a whole page. Reading 1 MB images peaked at 687 MB with 300 in a page, at 309 MB with
100, and at 124 MB with one.
"""

import base64
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tandem.batch.errors import BatchError
from tandem.batch.exact_json import Number
from tandem.batch.files.types import Embedded, Stat
from tandem.batch.inputs.cells import hash_in
from tandem.batch.inputs.columns import is_media_column, normalize
from tandem.batch.inputs.formats import cursor, signatures
from tandem.batch.inputs.formats.parquet.values import holds_bytes, to_json
from tandem.batch.inputs.formats.streams import CHUNK_BYTES, Stream, open_stream
from tandem.batch.inputs.formats.types import InputFile, Record, ShardFile

_BATCH_BYTES = 1024 * 1024
_BATCH_ROWS = 256
_SAMPLED_ROWS = 16
_SHORTEST_FILE = 33  # So that a hash is never taken for a file by its first bytes.


@dataclass(frozen=True, slots=True)
class Cell(ShardFile):
    position: cursor.Position

    def copy_to(self, target: IO[bytes]) -> None:
        cursor.copy(self, self.position, _files, target)


def read(file: InputFile, stream: Stream) -> Iterator[Record]:
    # Spark and Hive store some columns only in the names of folders, such as year=2024/.
    partitions = {name: unquote(value) for name, value in re.findall(r"(\w+)=([^/]*)/", file.name)}
    with _opened(file, stream) as table:
        for row, columns, files in _rows(file, table, None, lambda: 0):
            embedded: dict[str, Embedded] = {
                stat.tag: Cell(f"{file}, row {row + 1}", stat, file, (row, number))
                for number, (stat, _) in enumerate(files)
            }
            files.clear()
            columns |= {name: value for name, value in partitions.items() if name not in columns}
            yield Record(row + 1, columns, embedded)


def _files(shard: InputFile, goal: Callable[[], int]) -> Generator[cursor.Item, None, None]:
    with open_stream(shard) as stream, _opened(shard, stream) as table:
        for row, _, files in _rows(shard, table, _binary_columns(table), goal):
            for number, (_, data) in enumerate(files):
                yield (row, number), [data]


@contextmanager
def _opened(file: InputFile, stream: Stream) -> Iterator[pq.ParquetFile]:
    try:
        # Reading through a Python file would make one more copy of each page.
        local = isinstance(file.location, Path) and pa.OSFile(os.fsencode(file.location))
        with local or nullcontext(stream.data) as data:
            # Without these options, pyarrow loads a whole row group.
            yield pq.ParquetFile(
                data, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        if "magic bytes" in cause or "file size is" in cause:
            cause = "it is cut off, or is still being written"
        raise BatchError(f"{file} cannot be read as Parquet: {cause}.") from error
    finally:
        pa.default_memory_pool().release_unused()


def _rows(
    file: InputFile, table: pq.ParquetFile, columns: list[str] | None, goal: Callable[[], int]
) -> Iterator[tuple[int, dict[str, Any], list[tuple[Stat, bytes]]]]:
    """Yields each row's number, its values and its files. Skips row groups before `goal`."""
    names = table.schema_arrow.names
    if twice := [name for name in names if names.count(name) > 1]:
        raise BatchError(f"{file}: two columns are called {twice[0]!r}.")
    binary, with_files = _binary_columns(table), _columns_with_files(file, table)
    files: dict[str, tuple[Stat, bytes]] = {}

    def on_bytes(name: str, data: bytes, is_file: bool) -> Any:
        if not (is_file or name in with_files or is_media(data)):
            return base64.b64encode(data).decode()
        stat = cursor.stat_of([data])
        files[stat.tag] = stat, data
        return {"sha256": stat.tag, "size": Number(stat.size)}

    end = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        row, end = end, end + group.num_rows
        if end <= goal():
            continue
        size = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
        # The sizes are after encoding, so they do not show a large file that is in many rows.
        size = 1 if with_files else max(1, min(size, _BATCH_ROWS))
        for batch in table.iter_batches(size, [index], columns, use_threads=False):
            names = batch.schema.names
            pairs = zip(names, batch.columns, strict=True)
            values = [to_json(array, partial(on_bytes, name)) for name, array in pairs]
            for cells in zip(*values, strict=True):
                found = dict(zip(names, cells, strict=True))
                tags = _hashes([found[name] for name in binary]) if files else ()
                yield row, found, [files[tag] for tag in tags if tag in files]
                row += 1
            files.clear()


def _hashes(value: Any) -> Iterator[str]:
    if digest := hash_in(value):
        yield digest
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _hashes(item)


def _binary_columns(table: pq.ParquetFile) -> list[str]:
    return [field.name for field in table.schema_arrow if holds_bytes(field.type)]


def _columns_with_files(file: InputFile, table: pq.ParquetFile) -> set[str]:
    """Every value in these is a file, even a damaged one or one of a rare format."""
    chosen = {normalize(name) for name in (file.column or "").split(",")}
    binary = _binary_columns(table)
    found = {name for name in binary if is_media_column(name) or normalize(name) in chosen}

    def note(name: str, data: bytes, is_file: bool) -> None:
        if is_file or is_media(data):
            found.add(name)

    for name in set(binary) - found:
        for batch in islice(table.iter_batches(1, None, [name], use_threads=False), _SAMPLED_ROWS):
            to_json(batch.column(0), partial(note, name))
            if name in found:
                break
    return found


def is_media(data: bytes) -> bool:
    return len(data) >= _SHORTEST_FILE and signatures.is_media(data)
