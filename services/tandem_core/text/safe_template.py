"""Renders a chat template so that a user's text cannot become a marker.

The template first runs on the real text, as in transformers. If the user's text has a character
that could be part of a marker, the template runs again on escaped text. The second output shows
which characters are the user's. It is used only if it unescapes to the first output.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime

from jinja2 import nodes

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json
from tandem_core.model.escaping import Escaper, map_strings
from tandem_core.text.escaped_jinja import EscapedTextEnvironment
from tandem_core.text.template import ChatTemplate, Turn


class SafeTemplate:
    def __init__(self, template: ChatTemplate, markers: Collection[str]) -> None:
        # Escaping the first character of each marker is enough, unless the template writes that
        # character and lets other text complete the marker.
        every_character = _builds_markers_from_parts(template.syntax_tree, markers)
        self._escaper = Escaper(markers, every_character=every_character)
        environment = EscapedTextEnvironment(template.constants, self._escaper)
        self._template = template
        self._escaping_template = template.compiled_in(environment, environment.escape)

    def render(self, turns: Sequence[Turn], variables: Json | None = None) -> str:
        """Takes real text, and returns escaped text for `Tokenizer.encode`."""
        variables = variables or {}
        now = datetime.now()  # Both runs must print the same time.
        rendered = self._template.render(turns, variables, now)

        user_text = [part.get("text") for turn in turns for part in turn.parts]
        user_text += [turn.reasoning for turn in turns]
        user_text += [turn.tool_fields for turn in turns if turn.tool_fields]
        user_text += variables.values()
        with suppress(InvalidRequest, RecursionError):  # Variables can be nested to any depth.
            if map_strings(self._escaper.escape, user_text) == user_text:
                return rendered
            escaped = self._escaping_template.render(turns, variables, now)
            if self._escaper.unescape(escaped) == rendered:
                return escaped
        raise InvalidRequest(
            "The model's chat template changes this text in such a way that it cannot be told "
            "apart from the template's special tokens. Remove characters such as < and [ from it.",
            param="chat_template_kwargs" if variables.keys() - {"tools"} else "messages",
        )


def _builds_markers_from_parts(tree: nodes.Template, markers: Collection[str]) -> bool:
    """Finds code such as `'<|' + name + '|>'`, `'<|%s|>' % name` or `text.replace('X', name)`."""
    prefixes = tuple({marker[:end] for marker in markers for end in range(1, len(marker))})
    literals = [node.data for node in tree.find_all(nodes.TemplateData)]
    literals += [str(node.value) for node in tree.find_all(nodes.Const)]
    for literal in literals:
        if any(piece.endswith(prefixes) for piece in re.split("[%{]", literal)):
            return True
    for node in tree.find_all((nodes.Filter, nodes.Call)):
        match node:
            case nodes.Filter(name="replace") | nodes.Call(node=nodes.Getattr(attr="replace")):
                if node.kwargs or not all(isinstance(arg, nodes.Const) for arg in node.args):
                    return True
    return False
