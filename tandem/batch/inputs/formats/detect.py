"""Reads one input file in the format that its content has. A pipe has no suffix to go by."""

import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from tandem.batch.errors import BatchError
from tandem.batch.extras import require
from tandem.batch.inputs.formats import csv_table, json_array, json_lines, signatures, webdataset
from tandem.batch.inputs.formats.streams import Stream, open_stream
from tandem.batch.inputs.formats.types import InputFile, Record

Reader = Callable[[InputFile, Stream], Iterator[Record]]

_COMPRESSED = r"(\.(gz|bz2|xz|zstd?))?$"
TAR_NAME = re.compile(rf"\.(tar|tgz|tbz2?|txz|tzst){_COMPRESSED}", re.IGNORECASE)
PARQUET_NAME = re.compile(rf"\.(parquet|parq|pq){_COMPRESSED}", re.IGNORECASE)
_JSON_LINES_NAME = re.compile(rf"\.(jsonl|ndjson){_COMPRESSED}", re.IGNORECASE)

_copies: list[IO[bytes]] = []  # Open until the process ends, because rows point into them.


def read_file(file: InputFile) -> Generator[Record, None, None]:
    with open_stream(file) as stream:
        read = _reader(file, stream)
        # A shard is read again during the job, and Parquet is read from its end.
        is_shard = read in (webdataset.read, _read_parquet)
        if is_shard and (stream.is_pipe or (stream.is_compressed and read is _read_parquet)):
            _copies.append(copy := tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(stream.data, copy)
            copy.seek(0)
            yield from read_file(replace(file, location=Path(f"/dev/fd/{copy.fileno()}")))
            return
        try:
            yield from read(file, stream)
        except UnicodeError as error:
            raise BatchError(f"{file} is not text ({error}). Save it in UTF-8.") from error


def _reader(file: InputFile, stream: Stream) -> Reader:
    head, opening = stream.head, stream.opening
    # Text may have a stray control code, or be in the wrong encoding. It seldom has both faults.
    has_codes = re.search(rb"[\0-\x08]", head) is not None
    is_binary = has_codes and ("\ufffd" in opening[:-1] or "\0\0" in opening)
    if signatures.is_tar(head):
        return webdataset.read
    if signatures.is_parquet(head):
        return _read_parquet
    if why := signatures.why_not_read(head):
        raise BatchError(f"{file} is {why}.")
    if signatures.is_media(head) and (has_codes or head.startswith((b"%PDF", b"YUV4"))):
        return _read_media
    if TAR_NAME.search(file.name) and (is_binary or not head):
        return webdataset.read
    if PARQUET_NAME.search(file.name) and (is_binary or not head):
        return _read_parquet
    if is_binary:
        raise BatchError(f"{file} is not text, Parquet, a tar or a known kind of image or video.")
    if file.name.endswith(".json") and re.match(r"```|/[/*] |# ", opening):
        raise BatchError(f"{file} starts with a comment or a code fence. JSON allows neither.")
    if re.match(r"\[\s*([\]{\"]|$)", opening) or (
        opening[:1] == "[" and file.name.endswith(".json")
    ):
        return json_array.read
    # A list may start with a file that Windows has named, such as {1B2C-3D}.jpg.
    if re.match(r"\{(?![\w-]+\})", opening) or _JSON_LINES_NAME.search(file.name):
        return json_lines.read
    return csv_table.read


def _read_parquet(file: InputFile, stream: Stream) -> Iterator[Record]:
    require("pyarrow", "parquet", "Reading Parquet")
    from tandem.batch.inputs.formats.parquet import table

    return table.read(file, stream)


def _read_media(file: InputFile, stream: Stream) -> Iterator[Record]:
    if stream.is_pipe or stream.is_compressed:
        form = "a pipe" if stream.is_pipe else "a compressed file"
        raise BatchError(f"{file} is an image or a video in {form}. Give the plain file's path.")
    yield Record(0, {file.column or "path": file.name}, column=file.column or "path")
