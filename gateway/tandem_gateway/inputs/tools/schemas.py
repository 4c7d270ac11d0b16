"""Narrows a function's JSON Schema, so that a grammar can enforce it and the arguments end.

Whatever matches the result also matches the original. The model is shown the original.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

from tandem_core.model.checkpoint import Json

# For a small model, where the schema sets no limit. Such a model may repeat itself without end.
MAX_CHARACTERS, MAX_ITEMS = 500, 20
_LARGEST, _STEP = 10**12, 1e-6
_KEY_PATTERN = "^[A-Za-z0-9_ -]{1,40}$"

DEFINITIONS = ("$defs", "definitions")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# The formats that llguidance enforces. In JSON Schema, any other format is only a label.
_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def narrowed(parameters: Json, *, with_limits: bool) -> Json:
    root = copy.deepcopy(parameters)
    # Pydantic describes a recursive model by a reference to it.
    root = copy.deepcopy(resolved(root, root)) | {k: root[k] for k in DEFINITIONS if k in root}
    root["type"] = "object"
    if keywords_of(root) == {"type"}:
        root["properties"] = {}
    # If several schemas describe one object, none of them knows all of its keys.
    is_composed = any(map(_shares_an_object, subschemas(root)))
    for schema in subschemas(root):
        _replace_unsupported(schema)
        if not is_composed:
            _close(schema, always=with_limits)
        if with_limits:
            _limit(schema)
    return root


def keywords_of(schema: Json) -> set[str]:
    """The keywords that can constrain a value."""
    return schema.keys() - _ANNOTATIONS - {*DEFINITIONS}


def resolved(schema: Json, root: Json) -> Json:
    """Follows one reference to the root's definitions, if the schema is nothing else."""
    if keywords_of(schema) == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", section, name] if isinstance(root.get(section), dict):
                if section in DEFINITIONS and isinstance(found := root[section].get(name), dict):
                    return found
    return schema


def subschemas(schema: object) -> Iterator[Json]:
    """Yields a schema before those in it, so the caller may change which those are."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("properties", "patternProperties", *DEFINITIONS):
        for inner in _of_type(schema, keyword, dict).values():
            yield from subschemas(inner)
    for keyword in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
        for inner in _of_type(schema, keyword, list):
            yield from subschemas(inner)
    for keyword in ("items", "additionalProperties"):
        yield from subschemas(schema.get(keyword))


def _of_type(schema: Json, keyword: str, kind: type) -> Any:
    """A malformed keyword counts as empty here. The grammar's compiler reports it."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _shares_an_object(schema: Json) -> bool:
    is_combined = any(keyword in schema for keyword in _COMBINATORS)
    has_keys = "properties" in schema or "required" in schema
    return (is_combined and has_keys) or len(_of_type(schema, "allOf", list)) > 1


def _replace_unsupported(schema: Json) -> None:
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") == {"type": "string"}:  # Zod writes this for every record.
        del schema["propertyNames"]
    if "discriminator" in schema and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")  # The tag lets only one branch match.
    # Pydantic's Decimal is a number, or a string whose pattern looks ahead.
    branches = _of_type(schema, "anyOf", list)
    if usable := [each for each in branches if not _looks_around(each)]:
        schema["anyOf"] = usable


def _looks_around(schema: object) -> bool:
    return isinstance(schema, dict) and bool(_LOOKAROUND.search(_of_type(schema, "pattern", str)))


def _close(schema: Json, *, always: bool) -> None:
    """Keeps the model from inventing keys, and from leaving out the tag of a union."""
    if not isinstance(properties := schema.get("properties"), dict):
        return
    required = _of_type(schema, "required", list)
    lists_all = all(isinstance(key, str) and key in properties for key in required)
    if lists_all and not schema.keys() & {"patternProperties", "minProperties"}:
        schema["additionalProperties"] = not always and schema.get("additionalProperties", False)
    tags = [key for key, each in properties.items() if isinstance(each, dict) and "const" in each]
    if tags and lists_all and "default" in properties[tags[0]]:
        schema["required"] = list(dict.fromkeys([*required, *tags]))


def _limit(schema: Json) -> None:
    if not keywords_of(schema):
        schema["type"] = ["string", "number", "boolean", "null"]
    if "enum" in schema or "const" in schema:
        return
    types = _of_type(schema, "type", list) or [schema.get("type")]
    if "string" in types:
        schema.setdefault("maxLength", MAX_CHARACTERS + _of_type(schema, "minLength", int))
    if "array" in types:
        schema.setdefault("maxItems", MAX_ITEMS + _of_type(schema, "minItems", int))
        schema.setdefault("items", {})
    if "object" in types and keywords_of(schema) <= {"type", "additionalProperties"}:
        values = schema.get("additionalProperties", True)
        if values is not False:
            schema["patternProperties"] = {_KEY_PATTERN: {} if values is True else values}
            schema |= {"additionalProperties": False, "maxProperties": MAX_ITEMS}
    if "number" in types or "integer" in types:
        _limit_digits(schema, has_fraction="number" in types)


def _limit_digits(schema: Json, *, has_fraction: bool) -> None:
    sizes = [abs(size) for key in _BOUNDS if isinstance(size := schema.get(key), int | float)]
    if any(size and not 100 * _STEP <= size < _LARGEST for size in sizes):
        return  # The limits might leave no value.
    if "exclusiveMinimum" not in schema:
        schema.setdefault("minimum", -_LARGEST)
    if "exclusiveMaximum" not in schema:
        schema.setdefault("maximum", _LARGEST)
    if has_fraction:
        schema.setdefault("multipleOf", _STEP)
