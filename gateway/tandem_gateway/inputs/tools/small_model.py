"""Limits the size of a small model's values, because it may repeat itself without end."""

from collections.abc import Iterator

from tandem_core.model.checkpoint import Json
from tandem_gateway.inputs.tools.schemas import keywords_of, of_type
from tandem_gateway.outputs.tool_warnings import Unit

_CHARACTERS, _ITEMS, _KEY_CHARACTERS, _DIGITS, _DECIMALS = 500, 20, 40, 15, 6
_LARGEST, _STEP = 10**_DIGITS - 1, 10**-_DECIMALS
_KEY_PATTERN = f"^[A-Za-z0-9_ -]{{1,{_KEY_CHARACTERS}}}$"
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")


def add_limits(schema: Json) -> Iterator[tuple[int, Unit]]:
    """Adds the limits that one schema lacks, and yields them."""
    if not keywords_of(schema):
        schema["type"] = ["string", "number", "boolean", "null"]
    if "enum" in schema or "const" in schema:
        return
    types = of_type(schema, "type", list) or [schema.get("type")]
    if "string" in types and "maxLength" not in schema:
        schema["maxLength"] = _CHARACTERS + of_type(schema, "minLength", int)
        yield schema["maxLength"], Unit.CHARACTERS
    if "array" in types:
        schema.setdefault("items", {})
        if "maxItems" not in schema:
            schema["maxItems"] = _ITEMS + of_type(schema, "minItems", int)
            yield schema["maxItems"], Unit.ITEMS
    if "object" in types and keywords_of(schema) <= {"type", "additionalProperties"}:
        values = schema.get("additionalProperties", True)
        if values is not False:
            schema["patternProperties"] = {_KEY_PATTERN: {} if values is True else values}
            schema |= {"additionalProperties": False, "maxProperties": _ITEMS}
            yield from ((_ITEMS, Unit.KEYS), (_KEY_CHARACTERS, Unit.KEY_CHARACTERS))
    if "number" in types or "integer" in types:
        yield from _limit_digits(schema, has_fraction="number" in types)


def _limit_digits(schema: Json, *, has_fraction: bool) -> Iterator[tuple[int, Unit]]:
    sizes = [abs(size) for key in _BOUNDS if isinstance(size := schema.get(key), int | float)]
    if any(size and not 100 * _STEP <= size < _LARGEST for size in sizes):
        return  # The limits might leave no value.
    for end, size in (("Minimum", -_LARGEST), ("Maximum", _LARGEST)):
        if not schema.keys() & {end.lower(), f"exclusive{end}"}:
            schema[end.lower()] = size
            yield _DIGITS, Unit.DIGITS
    if has_fraction and "multipleOf" not in schema:
        schema["multipleOf"] = _STEP
        yield _DECIMALS, Unit.DECIMALS
