"""The sandboxed Jinja environment that transformers gives to chat templates."""

import json
import re
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json

_NON_ASCII_EXCEPT_SURROGATES = re.compile("[\x7f-\ud7ff\ue000-\U0010ffff]")


class ChatEnvironment(ImmutableSandboxedEnvironment):
    def __init__(self, constants: Json) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _raise_exception, **constants}


def error_text(message: object) -> str:
    """A template's error may quote MEDIA_MARK, which cannot be encoded in a response."""
    return str(message).encode(errors="replace").decode()[:500]


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. It does not change the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's filter, which escapes for HTML. Stand-ins and MEDIA_MARK pass unchanged."""
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if ensure_ascii:
        return _NON_ASCII_EXCEPT_SURROGATES.sub(lambda found: json.dumps(found[0])[1:-1], text)
    return text


def _raise_exception(reason: str) -> NoReturn:
    raise InvalidRequest(
        f"The model's chat template refuses this: {error_text(reason)}", param="messages"
    )
