"""Reads a table's rows as a job reads a Parquet file's. Arrays and PIL images are files too."""

import base64
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
from PIL import Image
from ray.data.block import BlockAccessor

from tandem.batch.exact_json import Number
from tandem.batch.files.types import Embedded, Stat
from tandem.batch.inputs.columns import is_media_column, normalize
from tandem.batch.inputs.formats.parquet.table import is_media
from tandem.batch.inputs.formats.parquet.values import to_json
from tandem.batch.inputs.formats.types import Record
from tandem.client.sources import upload_of


@dataclass(frozen=True, slots=True)
class _Cell(Embedded):
    name: str
    stat: Stat
    content: Any

    def read(self) -> bytes:
        return upload_of(self.content, self.name).open().read()


def records_of(table: pa.Table, column: str | None) -> list[Record]:
    """All bytes in `column` are files. It may be several names, with commas between them."""
    chosen = {normalize(name) for name in (column or "").split(",")}
    files: dict[str, Embedded] = {}
    values = {}
    for name in table.column_names:
        has_files = is_media_column(name) or normalize(name) in chosen
        convert = partial(_to_json, files, name, has_files)
        if getattr(table[name].type, "extension_name", "").startswith("ray."):
            rows = BlockAccessor.for_block(table.select([name])).iter_rows(public_row_format=True)
            values[name] = [convert(row[name]) for row in rows]
        else:
            values[name] = [cell for part in table[name].chunks for cell in to_json(part, convert)]
    return [
        Record(number, dict(zip(values, cells, strict=True)), files)
        for number, cells in enumerate(zip(*values.values(), strict=True), 1)
    ]


def _to_json(
    files: dict[str, Embedded], name: str, has_files: bool, value: Any, is_file: bool = False
) -> Any:
    """Puts each file in `files`, and its key in its place."""
    convert = partial(_to_json, files, name, has_files)
    match value:
        case bytes() if has_files or is_file or is_media(value):
            size = len(value)
        case Image.Image():
            size = 4 * value.width * value.height
        case np.ndarray() if value.ndim in (2, 3) and (has_files or value.dtype == np.uint8):
            size = value.nbytes
        case np.ndarray() if value.ndim != 4 and value.dtype != object:
            return {"array": str(value)} if has_files or value.ndim > 1 else convert(value.tolist())
        # Ray stacks a list of images into one array if they have the same size.
        case np.ndarray() | list() | tuple():
            return [convert(item) for item in value]
        case dict():
            return {str(key): convert(item) for key, item in value.items()}
        case bytes():
            return base64.b64encode(value).decode()
        case None | bool():
            return value
        case int() | float() | np.number():
            return Number(value) if np.isfinite(float(value)) else None
        case _:
            return str(value)
    key = uuid4().hex  # Only a job that resumes needs a true hash.
    files[key] = _Cell(name, Stat(size, "", None), value)
    return {"sha256": key, "size": Number(size)}
