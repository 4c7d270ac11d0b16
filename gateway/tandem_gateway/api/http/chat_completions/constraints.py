"""Converts the fields that constrain an answer, under OpenAI's, vLLM's and LMDeploy's names."""

import json
from collections.abc import Iterator

from tandem_core.api import response_format
from tandem_core.errors import InvalidRequest
from tandem_core.v1.gateway_pb2 import Completion
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.api.http.schema import ChatBody


def constraint_of(body: ChatBody) -> Completion:
    """Returns a Completion that has only the schema, the regular expression or the choices."""
    given = dict(_constraints(body))
    first, constraint = next(iter(given.items()), ("", Completion()))
    for name, other in given.items():
        if not (other.sampling.json_schema or other.regex or other.choices):
            raise InvalidRequest(f"{name} is empty.", param=name)
        # A client may send one constraint under two names, to suit several versions of vLLM.
        if other != constraint:
            raise InvalidRequest(f"{first} and {name} differ. Give one.", param=name)
    return constraint


def _constraints(body: ChatBody) -> Iterator[tuple[str, Completion]]:
    structured = body.structured_outputs
    format_schema = format_regex = None
    match body.response_format:
        case {"type": "regex_schema", "regex_schema": str(text)}:
            format_regex = text.encode(errors="replace").decode()
        case other:
            format_schema = response_format.schema_of(other) or None
    for name, schema in (
        ("response_format", format_schema),
        ("guided_json", body.guided_json),
        ("structured_outputs.json", structured.json_schema),
        ("structured_outputs.json_object", {"type": "object"} if structured.json_object else None),
    ):
        if schema is not None:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            yield name, Completion(sampling=Sampling(json_schema=text))
    for name, regex in (
        ("response_format", format_regex),
        ("guided_regex", body.guided_regex),
        ("structured_outputs.regex", structured.regex),
    ):
        if regex is not None:
            yield name, Completion(regex=regex)
    for name, choices in (
        ("guided_choice", body.guided_choice),
        ("structured_outputs.choice", structured.choice),
    ):
        if choices is not None:
            yield name, Completion(choices=choices)
