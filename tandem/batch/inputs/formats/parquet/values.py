"""Turns Arrow's values into JSON's, without loss. docs/datasets.md has the table."""

import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from tandem.batch.exact_json import Number

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

# It takes a binary value, and whether that is in Hugging Face's struct of `bytes` and `path`.
OnBytes = Callable[[bytes, bool], Any]


def to_json(array: pa.Array, on_bytes: OnBytes, *, is_file: bool = False) -> list[Any]:
    """`to_pylist` alone refuses or rounds nanoseconds, and refuses years after 9999."""
    kind = array.type

    def each(values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
        return [None if value is None else convert(value) for value in values]

    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            return each(array.storage.to_pylist(), lambda value: str(uuid.UUID(bytes=value)))
        return to_json(array.storage, on_bytes)
    if types.is_dictionary(kind):
        return to_json(array.dictionary_decode(), on_bytes)
    if types.is_struct(kind):
        names = [field.name for field in kind]
        fields = [
            to_json(values, on_bytes, is_file=name == "bytes" and "path" in names)
            for name, values in zip(names, array.flatten(), strict=True)
        ]
        rows = zip(array, *fields, strict=True)
        return [
            dict(zip(names, rest, strict=True)) if row.is_valid else None for row, *rest in rows
        ]
    if types.is_nested(kind):
        lists = each([row.values for row in array], lambda values: to_json(values, on_bytes))
        return each(lists, _as_object) if types.is_map(kind) else lists
    if types.is_temporal(kind):
        counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return each(counts.to_pylist(), lambda count: _time(count, kind))
    values: list[Any] = array.to_pylist()
    if types.is_integer(kind):
        return each(values, Number)
    if types.is_floating(kind):
        return each(values, lambda value: Number(_NOT_FINITE.get(text := repr(value), text)))
    if types.is_decimal(kind):
        return each(values, lambda value: Number(f"{value:f}"))
    if is_binary(kind):
        return each(values, lambda value: on_bytes(value, is_file))
    return values


def is_binary(kind: pa.DataType) -> bool:
    checks = types.is_binary, types.is_large_binary, types.is_binary_view
    return any(check(kind) for check in (*checks, types.is_fixed_size_binary))


def holds_bytes(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return holds_bytes(kind.storage_type)
    if types.is_dictionary(kind):
        return holds_bytes(kind.value_type)
    return is_binary(kind) or any(holds_bytes(kind.field(i).type) for i in range(kind.num_fields))


def _as_object(entries: list[dict[str, Any]]) -> Any:
    """A map whose keys cannot be an object's stays a list of pairs."""
    pairs = [list(entry.values()) for entry in entries]
    are_names = all(type(key) is str for key, _ in pairs)
    return dict(pairs) if are_names and len(dict(pairs)) == len(pairs) else pairs


def _time(count: int, kind: pa.DataType) -> str:
    if types.is_duration(kind):
        return Number(f"{Decimal(f'{count}e-{_DIGITS[kind.unit]}'):f}")
    if types.is_date(kind):
        return str(np.datetime64(count, "D" if kind.bit_width == 32 else "ms")).partition("T")[0]
    text = str(np.datetime64(count, kind.unit))
    if "." in text:
        text = text.rstrip("0").removesuffix(".")
    if types.is_time(kind):
        return text.partition("T")[2]
    return f"{text}Z" if kind.tz else text
