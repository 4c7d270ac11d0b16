"""Leaves the signatures of URLs out of a row's key, so that a job resumes with fresh URLs."""

from dataclasses import replace
from typing import Any

from tandem.batch.files.url import unsigned
from tandem.batch.inputs.rows import Row


def without_signatures(row: Row) -> Row:
    """A row with only local files stays as it is, because released jobs have its key."""
    if "://" not in row.path:
        return row
    path = row.path
    for ref in row.files or [path]:  # A faulty row has no files.
        if isinstance(ref, str):
            path = path.replace(ref, unsigned(ref))
    return replace(row, path=path, columns=_unsigned(row.columns))


def _unsigned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unsigned(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_unsigned(each) for each in value]
    return unsigned(value) if isinstance(value, str) else value
