"""`--prompt-template`: a prompt in which `{name}` stands for a column of the row."""

import json
from collections.abc import Mapping
from string import Formatter
from typing import Any

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.inputs.columns import get_cell
from tandem_core.errors import InvalidRequest

_BRACES = "For a brace in the prompt itself, write {{ or }}"


class Template:
    """`str.format` is not used, because it would also read Python's attributes of a cell."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(Formatter().parse(text))
        except ValueError as error:
            raise BatchError(f"--prompt-template cannot be read: {error}. {_BRACES}.") from None
        if any(name == "" or spec or conversion for _, name, spec, conversion in self._parts):
            raise BatchError(
                f"--prompt-template takes only a column's name in braces, such as {{title}}. "
                f"{_BRACES}."
            )
        self.names = [name for _, name, _, _ in self._parts if name]

    def fill(self, columns: Mapping[str, Any]) -> str:
        return "".join(
            text + (_text_of(columns, name) if name else "") for text, name, _, _ in self._parts
        )


def cell_at(columns: Mapping[str, Any], name: str) -> Any:
    """`json.title` is the column of that name, or else `title` in the object in `json`."""
    value = get_cell(columns, name)
    outer, _, inner = name.partition(".")
    if value is None and inner and isinstance(nested := get_cell(columns, outer), Mapping):
        return cell_at(nested, inner)
    return value


def _text_of(columns: Mapping[str, Any], name: str) -> str:
    value = cell_at(columns, name)
    if value is None or (isinstance(value, exact_json.Number) and value == "NaN"):
        raise InvalidRequest(f"The row has no value for {{{name}}} in --prompt-template.")
    if isinstance(value, str):
        return value
    return json.dumps(exact_json.plain(value), ensure_ascii=False)
