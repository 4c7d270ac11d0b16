"""Rewrites a function's JSON Schema, so that a grammar can enforce it and the arguments end.

Whatever matches the result also matches the original, except for the keywords that are reported as
dropped. The model is shown the original.
"""

import copy
import re
from collections.abc import Iterator

from tandem_core.model.checkpoint import Json
from tandem_gateway.inputs.tools import small_model
from tandem_gateway.inputs.tools.schemas import (
    DEFINITIONS,
    keywords_of,
    of_type,
    resolved,
    subschemas,
)
from tandem_gateway.outputs.tool_warnings import SchemaChanges, Unit

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
# The formats that llguidance enforces. In JSON Schema, any other format is only a label.
_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_UNENFORCEABLE = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "not", "if", "then", "else"),
}
_DISTINCT_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_DIGITS = 18
_MAX_GROWTH = 4  # Nested maps would otherwise multiply a schema's size at each level.
_LOOKAROUND = re.compile(r"\(\?<?[=!]|(?<!\\)\\[bB1-9]")  # Also word boundaries and references.
# Zod's pattern for an address starts so. The format already forbids such dots.
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"


def narrowed(parameters: Json, *, with_limits: bool, may_drop: bool) -> tuple[Json, SchemaChanges]:
    root, changes = copy.deepcopy(parameters), SchemaChanges()
    # Pydantic describes a recursive model by a reference to it.
    root = copy.deepcopy(resolved(root, root)) | {k: root[k] for k in DEFINITIONS if k in root}
    root["type"] = "object"
    if keywords_of(root) == {"type"}:
        root["properties"] = {}
    # If several schemas describe one object, none of them knows all of its keys.
    is_composed = any(map(_shares_an_object, subschemas(root)))
    room = _MAX_GROWTH * len(str(root))
    for schema in subschemas(root):
        _replace_unsupported(schema)
        room -= _list_keys(schema, root, room)
        changes.added_limits.update(_narrow_bounds(schema))
        if may_drop:
            changes.dropped_keywords.update(_drop_unenforceable(schema))
        if not is_composed:
            _close(schema, always=with_limits)
        if with_limits:
            changes.added_limits.update(small_model.add_limits(schema))
    return root, changes


def _shares_an_object(schema: Json) -> bool:
    is_combined = any(keyword in schema for keyword in _COMBINATORS)
    has_keys = "properties" in schema or "required" in schema
    return (is_combined and has_keys) or len(of_type(schema, "allOf", list)) > 1


def _replace_unsupported(schema: Json) -> None:
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)
    pattern = of_type(schema, "pattern", str)
    if schema.get("format") == "email" and pattern.startswith(_NO_STRAY_DOTS):
        schema["pattern"] = "^" + pattern.removeprefix(_NO_STRAY_DOTS)
    if schema.get("required", []) is None:  # Go writes an empty list so.
        del schema["required"]
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") == {"type": "string"}:  # Zod writes this for every record.
        del schema["propertyNames"]
    if "anyOf" not in schema and "oneOf" in schema and _has_distinct_branches(schema):
        schema["anyOf"] = schema.pop("oneOf")
    # Pydantic's Decimal is a number, or a string whose pattern looks ahead. Zod writes an optional
    # value as a choice between the value and nothing.
    branches = of_type(schema, "anyOf", list)
    if usable := [each for each in branches if not (_looks_around(each) or each == {"not": {}})]:
        schema["anyOf"] = usable


def _has_distinct_branches(schema: Json) -> bool:
    """Whether a tag, a constant or a type lets only one branch of oneOf match."""
    branches = of_type(schema, "oneOf", list)
    tags = {_tag_of(each) for each in branches if isinstance(each, dict)}
    places = {place for place, _ in tags}
    is_distinct = len(tags) == len(branches) and len(places) == 1 and places != {""}
    return "discriminator" in schema or is_distinct


def _tag_of(branch: Json) -> tuple[str, str]:
    """Returns where the tag is, and its value."""
    match branch:
        case {"const": str(tag)}:
            return "const", tag
        case {"type": "object", "properties": dict(properties), "required": [str(key), *_]}:
            match properties.get(key):
                case {"const": str(tag)}:
                    return f"properties.{key}", tag
    return ("type", str(branch["type"])) if branch.get("type") in _DISTINCT_TYPES else ("", "")


def _list_keys(schema: Json, root: Json, room: int) -> int:
    """Gives a map whose keys come from an enum a property for each. Returns the added size."""
    names = resolved(of_type(schema, "propertyNames", dict), root)
    keys, values = of_type(names, "enum", list), schema.get("additionalProperties", {})
    has_other_rules = schema.keys() & {"properties", "patternProperties"}
    if not keys or has_other_rules or keywords_of(names) - {"type", "enum"}:
        return 0
    if (size := len(keys) * (len(str(values)) + 10)) > room:
        return 0
    schema["properties"] = {key: copy.deepcopy(values) for key in keys if isinstance(key, str)}
    schema["additionalProperties"] = False
    del schema["propertyNames"]
    return size


def _narrow_bounds(schema: Json) -> Iterator[tuple[int, Unit]]:
    """Go and Rust programs give the range of a 64-bit type, which llguidance cannot write."""
    for keyword, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > 10**_MAX_DIGITS:
            schema[keyword] = sign * 10**_MAX_DIGITS
            yield from ((_MAX_DIGITS, Unit.DIGITS), (_MAX_DIGITS + 1, Unit.DIGITS))


def _drop_unenforceable(schema: Json) -> Iterator[str]:
    dropped = schema.keys() & _UNENFORCEABLE
    if _looks_around(schema):
        dropped.add("pattern")
    required = map(str, of_type(schema, "required", list))
    if of_type(schema, "properties", dict).keys() - required:
        dropped |= schema.keys() & {"minProperties", "maxProperties"}
    for keyword in dropped:
        del schema[keyword]
        yield keyword
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        yield "oneOf"


def _looks_around(schema: object) -> bool:
    return isinstance(schema, dict) and bool(_LOOKAROUND.search(of_type(schema, "pattern", str)))


def _close(schema: Json, *, always: bool) -> None:
    """Keeps the model from inventing keys, and from leaving out the tag of a union."""
    if not isinstance(properties := schema.get("properties"), dict):
        return
    required = of_type(schema, "required", list)
    lists_all = all(isinstance(key, str) and key in properties for key in required)
    if lists_all and not schema.keys() & {"patternProperties", "minProperties"}:
        schema["additionalProperties"] = not always and schema.get("additionalProperties", False)
    tags = [key for key, each in properties.items() if isinstance(each, dict) and "const" in each]
    if tags and lists_all and "default" in properties[tags[0]]:
        schema["required"] = list(dict.fromkeys([*required, *tags]))
