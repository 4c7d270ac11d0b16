"""Converts OpenAI's response_format to the JSON Schema that a Sampling message carries."""

import json
from collections.abc import Mapping

from tandem_core.errors import InvalidRequest

_FORMS = (
    '{"type": "text"}, {"type": "json_object"} or '
    '{"type": "json_schema", "json_schema": {"schema": {...}}}'
)
# `name` and `description` are only labels. `strict` has no effect, as every schema is enforced.
_IGNORED_KEYS = {"name", "description", "strict"}


def schema_of(response_format: object) -> str:
    """Returns the schema as JSON, or an empty string if the answer may be any text."""
    match _without_nulls(response_format):
        case {"type": "text", **rest} if not rest:
            return ""
        case {"type": "json_object", **rest} if not rest:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {"schema": {**schema}, **others}, **rest} if (
            not rest and _IGNORED_KEYS.issuperset(others)
        ):
            return json.dumps(schema)
    raise InvalidRequest(f"response_format must be {_FORMS}.", param="response_format")


def _without_nulls(given: object) -> object:
    if not isinstance(given, Mapping):
        return given
    return {name: value for name, value in given.items() if value is not None}
