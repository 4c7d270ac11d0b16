"""The dialect of Jinja that chat templates are written in, made to work on escaped text."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json
from tandem_core.model.tokenizer import BRACKET_ESCAPES

# Not `replace`, with which a template could turn a user's text into a marker.
_SEARCHES = {
    *("startswith", "endswith", "find", "rfind", "index", "count"),
    *("split", "rsplit", "partition", "rpartition", "removeprefix", "removesuffix"),
}
_UNESCAPED_NON_ASCII = re.compile("[\x7f-\ud7ff\ue000-\U0010ffff]")


def compiled(source: str, constants: Json) -> tuple[jinja2.Template, set[str]]:
    """The template, and the variables that it reads beside `constants`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, **constants}
    tree = environment.parse(source)
    _escape_what_is_searched_for(tree, constants)
    return environment.from_string(tree), jinja2.meta.find_undeclared_variables(tree)


def readable(message: object) -> str:
    """A template's complaint may quote escaped text, which no error could carry."""
    brackets = {escape: bracket for bracket, escape in BRACKET_ESCAPES.items()}
    return str(message).translate(brackets).encode(errors="replace").decode()[:500]


def _escape_what_is_searched_for(tree: nodes.Template, constants: Json) -> None:
    """A template that looks for '</think>' in a message must look for it as it is there."""
    sought: list[nodes.Node] = []
    for test in tree.find_all(nodes.Compare):
        if any(name.name in constants for name in test.find_all(nodes.Name)):
            continue  # Such as eos_token == '</s>', where nothing is escaped.
        if test.ops[0].op in ("in", "notin"):
            sought.append(test.expr)
        elif test.ops[0].op in ("eq", "ne"):
            sought += [test.expr, test.ops[0].expr]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            sought += call.args[:1]
    for node in sought:
        for each in node.items if isinstance(node, nodes.Tuple) else [node]:
            if isinstance(each, nodes.Const) and isinstance(each.value, str):
                each.value = each.value.translate(BRACKET_ESCAPES)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and writes them unchanged."""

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
    """Jinja's own is meant for HTML. Escapes pass through this one as they are."""
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return (
        _UNESCAPED_NON_ASCII.sub(lambda c: json.dumps(c[0])[1:-1], text) if ensure_ascii else text
    )


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise InvalidRequest(
        f"The model's chat template refuses this: {readable(reason)}", param="messages"
    )
