"""Reads the answers of a job that has a --response-format."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from tandem.batch import exact_json
from tandem.batch.exact_json import Number
from tandem.batch.inputs.formats.json_lines import is_too_deep

_EXAMPLES = {"string": "", "boolean": True, "integer": Number("0"), "number": Number("0.5")}
_MAX_SCHEMA_DEPTH = 12
_MANY_BRACKETS = 100


def are_json(settings: Mapping[str, Any]) -> bool:
    return settings.get("response_format", {}).get("type") in ("json_object", "json_schema")


def fields_of(text: str, finish_reason: object) -> dict[str | None, Any]:
    """Raises a ValueError that gives the reason. An answer that is no object is the field None."""
    is_cut = finish_reason == "length"
    try:
        value = exact_json.parse(text)
        if text.count("[") + text.count("{") > _MANY_BRACKETS and is_too_deep({"": value}):
            raise ValueError("it is nested too deep")
    except (ValueError, RecursionError) as error:
        if not is_cut:
            raise ValueError(f"not valid JSON: {error}") from None
    else:
        if not is_cut or not isinstance(value, Number):  # 12 may be the start of 125.
            return _as_fields(value)
    raise ValueError("cut short by the token limit")


def example_fields(settings: Mapping[str, Any]) -> Iterator[dict[str | None, Any]]:
    """Yields answers that have all the schema's fields and types, which real answers may not."""
    schema = (settings["response_format"].get("json_schema") or {}).get("schema")
    return map(_as_fields, _examples(schema, schema, ()))


def _as_fields(value: Any) -> dict[str | None, Any]:
    return value if isinstance(value, dict) else {None: value}


def _examples(schema: Any, root: Any, parents: tuple[int, ...]) -> Iterator[Any]:
    if not isinstance(schema, dict) or id(schema) in parents or len(parents) > _MAX_SCHEMA_DEPTH:
        return
    parents = (*parents, id(schema))
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    if reference := schema.get("$ref"):
        options.append(reduce(_child, reference.split("/")[1:], root))
    for option in options:
        yield from _examples(option, root, parents)
    for value in schema.get("enum", ()):
        if value is not None:
            yield exact_json.parse(exact_json.as_line(value).decode())
    types = schema.get("type", ())
    for name in [types] if isinstance(types, str) else types:
        if name == "array":
            yield list(_examples(schema.get("items"), root, parents))
        elif name in _EXAMPLES:
            yield _EXAMPLES[name]
    for name, field in schema.get("properties", {}).items():
        for value in [*_examples(field, root, parents)] or [None]:
            yield {name: value}


def _child(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None
