"""Finds the parts of a JSON Schema, which may be malformed."""

from collections.abc import Iterator
from typing import Any

from tandem_core.model.checkpoint import Json

DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated"),
    *("$schema", "$comment", "readOnly", "writeOnly"),
}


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
        for inner in of_type(schema, keyword, dict).values():
            yield from subschemas(inner)
    for keyword in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
        for inner in of_type(schema, keyword, list):
            yield from subschemas(inner)
    for keyword in ("items", "additionalProperties"):
        yield from subschemas(schema.get(keyword))


def of_type(schema: Json, keyword: str, kind: type) -> Any:
    """A malformed keyword counts as empty here. The grammar's compiler reports it."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
