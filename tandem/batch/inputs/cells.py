"""Finds the files that one cell names: a path, a list, or the hash of a Parquet cell's bytes."""

import ast
import json
import re
from typing import Any, NamedTuple

from tandem.batch.inputs.columns import is_blank

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# As JSON and Python write a list, and as NumPy writes an array, without commas.
_WRITTEN_LIST = re.compile(rf"\s*+[\[(]\s*+(?:(?:{_QUOTED})\s*+,?\s*+)*+[\])]\s*")


class Named(NamedTuple):
    path: str  # Empty for bytes without a name.
    sha256: str = ""  # Set if the bytes are in the input.


def files_in_cell(cell: Any) -> list[Named]:
    """Raises a ValueError whose text follows the column's name."""
    if isinstance(cell, str):
        if cell.lstrip()[:1] in "[(" and is_written_list(cell):
            return files_in_cell(_parse_list(cell))
        return [] if is_blank(cell) else [Named(str(cell))]
    if isinstance(cell, list):
        return [file for item in cell for file in files_in_cell(item)]
    if isinstance(cell, dict):
        path = cell.get("path") or cell.get("url")
        if digest := hash_in(cell) or hash_in(cell.get("bytes")):
            return [Named(path if isinstance(path, str) else "", digest)]
        if path or not any(cell.values()):
            return files_in_cell(path)
    if cell is None:
        return []
    raise ValueError("must be a path, a list of paths, or an object with a path")


def is_written_list(cell: str) -> bool:
    return _WRITTEN_LIST.fullmatch(cell) is not None


def hash_in(value: Any) -> str:
    is_file = isinstance(value, dict) and value.keys() == {"sha256", "size"}
    return str(value["sha256"]) if is_file else ""


def _parse_list(cell: str) -> Any:
    try:
        return json.loads(cell)
    except ValueError:
        return [_unquoted(item) for item in re.findall(_QUOTED, cell)]


def _unquoted(item: str) -> str:
    # Python writes only these escapes. With any other, the backslashes are a Windows path's.
    if "\\" in item and re.fullmatch(r"([^\\]|\\[\\'\"]|\\x[\da-f]{2}|\\u[\da-f]{4})*", item):
        return str(ast.literal_eval(item))
    return item[1:-1]
