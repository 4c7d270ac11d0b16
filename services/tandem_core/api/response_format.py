"""OpenAI's response_format as the contract's JSON Schema."""

import json
from collections.abc import Mapping

from tandem_core.errors import InvalidRequest

_FORMS = (
    '{"type": "text"}, {"type": "json_object"} or '
    '{"type": "json_schema", "json_schema": {"schema": {...}}}'
)
# Labels for people. And `strict` asks for nothing more, since every schema is enforced.
_BESIDE_THE_SCHEMA = {"name", "description", "strict"}


def schema_of(response_format: object) -> str:
    """Empty if the answer may be any text."""
    match _without_nulls(response_format):
        case {"type": "text", **rest} if not rest:
            return ""
        case {"type": "json_object", **rest} if not rest:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {"schema": {**schema}, **labels}, **rest} if (
            not rest and _BESIDE_THE_SCHEMA.issuperset(labels)
        ):
            return json.dumps(schema)
    raise InvalidRequest(f"response_format must be {_FORMS}.", param="response_format")


def _without_nulls(given: object) -> object:
    if not isinstance(given, Mapping):
        return given
    return {name: value for name, value in given.items() if value is not None}
