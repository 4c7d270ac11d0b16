"""Converts Ray's batches to Arrow tables, and adds the results to them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

import pyarrow as pa
from ray.data.block import BlockAccessor

from tandem.batch.store.output import rename_reserved
from tandem.client.results import Usage

# The types are fixed. From a block with no failure, Arrow would infer none for `error`.
_ADDED_TYPES = {
    "finish_reason": pa.string(),
    "usage": pa.struct([(field.name, pa.int64()) for field in fields(Usage)]),
    "timestamps_s": pa.list_(pa.float64()),
    "error": pa.struct([("code", pa.string()), ("message", pa.string())]),
}
_REPORTED_TYPES = {
    "pages": pa.list_(pa.int64()),
    "computed_share": pa.float64(),
    "warnings": pa.list_(pa.string()),
}


def table_of(batch: Any) -> pa.Table:
    if isinstance(batch, Mapping):
        return pa.table({name: _column_of(name, cells) for name, cells in batch.items()})
    return BlockAccessor.for_block(batch).to_arrow()


def with_results(
    table: pa.Table,
    answer_names: Iterable[str],
    alert_names: Iterable[str],
    results: Sequence[Mapping[str, Any]],
) -> pa.Table:
    types = dict.fromkeys(answer_names, pa.string())
    if len(types) > 1:
        types["finish_reasons"] = pa.struct(types)
    if alerts := dict.fromkeys(alert_names, pa.float64()):
        types["alerts"] = pa.struct(alerts)
    taken = {*types, *table.column_names}
    types |= _ADDED_TYPES
    for name, kind in _REPORTED_TYPES.items():
        types[f"media_{name}" if name in taken else name] = kind  # As `columns_of` names it.
    added = {name: pa.array([each.get(name) for each in results], types[name]) for name in types}
    own = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(rename_reserved(own, set(added)) | added)


def _column_of(name: str, cells: Any) -> pa.Array:
    # Arrow goes first, because Ray would pickle the cells of a column of lists.
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(cells)
    return BlockAccessor.batch_to_arrow_block({name: cells})[name]
