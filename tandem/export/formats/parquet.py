"""Writes Parquet, with one type for each column."""

import json
import logging
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tandem.batch.errors import printable
from tandem.export.column_types import ColumnType, as_text, is_nan
from tandem.export.lines import CurrentLines
from tandem.export.options import Options
from tandem.export.table import Table

_ROW_GROUP_BYTES = 16 << 20
_MAX_BATCHES = 256  # In a row group. Lines that make small rows must not fill memory with arrays.
_PANDAS_TYPES = {"integer": ("int64", "Int64"), "boolean": ("bool", "boolean")}

log = logging.getLogger(__name__)


def write(lines: CurrentLines, file: BinaryIO, options: Options) -> None:
    table = Table(lines)
    if as_json := [name for name, each in table.columns.items() if each.has_text_for_other_values]:
        log.warning(
            "Written as text, wholly or in part, because no Parquet type holds their values: %s",
            printable(", ".join(as_json)),
        )
    schema = _batch(table, []).schema.with_metadata({"pandas": _pandas_metadata(table)})
    with pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for rows in table.batches():
            group.append(_batch(table, rows))
            size += group[-1].get_total_buffer_size()
            if size >= _ROW_GROUP_BYTES or len(group) == _MAX_BATCHES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _pandas_metadata(table: Table) -> str:
    """Without this, pandas reads integers as floats if one is missing, which changes long ids."""
    columns = []
    for name, column in table.columns.items():
        if name in table.with_nulls and column.kind in _PANDAS_TYPES:
            stored, loaded = _PANDAS_TYPES[column.kind]
            names = dict.fromkeys(("name", "field_name"), _utf8(name))
            columns.append(names | {"pandas_type": stored, "numpy_type": loaded, "metadata": None})
    return json.dumps({"index_columns": [], "column_indexes": [], "columns": columns})


def _batch(table: Table, rows: Sequence[dict[str, Any]]) -> Any:
    return pa.RecordBatch.from_arrays(*_arrays(table.columns, rows))


def _arrays(
    columns: dict[str, ColumnType], rows: Sequence[dict[str, Any]]
) -> tuple[list[Any], list[str]]:
    arrays = [_array(each, [row.get(name) for row in rows]) for name, each in columns.items()]
    return arrays, list(map(_utf8, columns))


def _array(column: ColumnType, values: list[Any]) -> Any:
    if "NaN" in values:
        values = [None if is_nan(value) else value for value in values]
    match column.kind:
        case "boolean":
            return pa.array(values, pa.bool_())
        case "integer":
            return pa.array([value and int(value) for value in values], pa.int64())
        case "float":
            return pa.array([value and float(value) for value in values], pa.float64())
        case "list":
            lists = [value or () for value in values]
            offsets = pa.array(list(accumulate(map(len, lists), initial=0)), pa.int32())
            items = _array(column.fields[""], list(chain.from_iterable(lists)))
            return pa.ListArray.from_arrays(offsets, items, mask=_nulls(values))
        case "object":
            arrays, names = _arrays(column.fields, [value or {} for value in values])
            return pa.StructArray.from_arrays(arrays, names, mask=_nulls(values))
    return pa.array([None if v is None else _utf8(as_text(v)) for v in values], pa.string())


def _nulls(values: list[Any]) -> Any:
    return pa.array([value is None for value in values], pa.bool_())


def _utf8(text: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, as the stored lines do."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
