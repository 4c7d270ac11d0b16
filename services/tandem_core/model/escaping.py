"""Escapes a user's text, so that the tokenizer finds no marker in it.

Escaping replaces a character with a stand-in: a surrogate code point, which valid text never
contains. A stand-in stays with the text when the text is cut or joined. The tokenizer first finds
the markers, and then turns the stand-ins back into characters.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

# Marks the place of a media item in a rendered prompt. It is the last surrogate.
MEDIA_MARK = "\udfff"
_STAND_INS = [chr(code) for code in range(0xD800, ord(MEDIA_MARK))]


class Escaper:
    """Escapes each character that starts a marker. With `every_character`, each one in a marker.

    Escapers of the same markers use the same stand-ins, so each can unescape the other's text.
    """

    def __init__(self, markers: Collection[str], *, every_character: bool = False) -> None:
        first = {"<", "["} | {marker[0] for marker in markers}
        spellings = "".join(markers)
        others = set(spellings + spellings.swapcase()) - first  # A template may change the case.
        self._escapes = dict(zip(sorted(first) + sorted(others), _STAND_INS, strict=False))
        self._unescapes = {new: old for old, new in self._escapes.items()}
        escaped = "".join(self._escapes if every_character else first)
        self._to_escape = re.compile(f"[{re.escape(escaped)}]")
        self._to_unescape = re.compile(f"[{''.join(self._unescapes)}]")

    def escape(self, text: str) -> str:
        return _replace_all(text, self._to_escape, self._escapes)

    def unescape(self, text: str) -> str:
        return text if text.isascii() else _replace_all(text, self._to_unescape, self._unescapes)


def _replace_all(text: str, pattern: re.Pattern[str], table: dict[str, str]) -> str:
    """Does the same as str.translate, but is much faster on text that is not ASCII."""
    for character in set(pattern.findall(text)):
        # Jinja's Markup strings override `replace`, to escape the new text for HTML.
        text = str.replace(text, character, table[character])
    return text


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Applies `function` to every string in nested lists, tuples and dicts, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_strings(function, item) for item in value)
    if isinstance(value, dict):
        return {map_strings(function, k): map_strings(function, v) for k, v in value.items()}
    return value
