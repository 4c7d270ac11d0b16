"""Reads JSON as it arrives, so that a large body neither blocks the event loop nor is copied.

`json.loads` holds the GIL until it ends, and needs several copies of its input. So it gets only an
outline of the body, in which a short placeholder stands for each long string. The outline's size
and its number of values are limited.
"""

import codecs
import json
import re
import secrets
import sys
from collections.abc import Callable
from typing import Any

from tandem_core.errors import InvalidRequest
from tandem_gateway.inputs import limits

Path = tuple[str, ...]  # The keys that lead to a value. Positions in lists are left out.

_UP_TO_A_LONG_STRING = re.compile(r'(?:[^"]++|"[^"]{0,1024}+")*+')
# The end of a chunk may cut an escape, or come between the halves of a surrogate pair.
_CUT_ESCAPE = re.compile(r'(?:\\u[dD][89abAB][^"]{2})?(?:\\(?:u[^"]{0,3})?)?\Z')
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_VALUE_BYTES = 256  # The memory of a parsed and validated value.
_OUTLINE_COPIES = 3


class JsonReader:
    def __init__(self) -> None:
        self.values = 0
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unread = ""
        self._outline: list[str] = []
        self._text = 0  # Characters that count towards limits.MAX_TEXT.
        self._strings: dict[str, str] = {}  # The long strings, by their placeholders.
        self._open_string: str | None = None
        self._held_bytes = 0

    @property
    def memory_bytes(self) -> int:
        """The memory that the body needs so far."""
        return self._held_bytes + sys.getsizeof(self._open_string) + self.values * _VALUE_BYTES

    def feed(self, data: bytes, *, is_last: bool = False) -> None:
        """The first chunk needs four bytes, which show the encoding."""
        if not self._decoder:
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))(
                "surrogatepass"
            )
        try:
            self._read(self._unread + self._decoder.decode(data, is_last), is_last)
        except ValueError as error:
            raise _not_json(error) from None

    def parse(self, may_be_long: Callable[[Path], bool]) -> Any:
        """Call this after the last chunk. `may_be_long` says which strings are not text."""

        def restored(value: Any, path: Path) -> Any:
            if isinstance(value, str) and value in self._strings:
                value = self._strings[value]
                self._count(text=0 if may_be_long(path) else len(value))
            elif isinstance(value, list):
                return [restored(item, path) for item in value]
            elif isinstance(value, dict):
                items = ((restored(key, ()), item) for key, item in value.items())
                return {key: restored(item, (*path, key)) for key, item in items}
            return value

        if self._open_string is not None:
            raise InvalidRequest("The body is not valid JSON: a string has no end.")
        outline = loads("".join(self._outline))
        try:
            return restored(outline, ()) if self._strings else outline
        except RecursionError as error:
            raise _not_json(error) from None

    def close(self) -> None:
        """Frees the memory now. An error's traceback could keep this object for much longer."""
        self._outline, self._strings, self._open_string = [], {}, None

    def _read(self, text: str, is_last: bool) -> None:
        # In `masked`, every quote starts or ends a string. The positions are those of `text`.
        masked = text.replace("\\\\", "__").replace('\\"', "__") if "\\" in text else text
        at, end = 0, len(text)
        if not is_last and (cut := _CUT_ESCAPE.search(masked, max(0, end - _LONGEST_ESCAPE))):
            end = cut.start()
        self._unread = text[end:]
        while at < end:
            if self._open_string is None:
                short = _UP_TO_A_LONG_STRING.match(masked, at, end)
                assert short
                quote = short.end()
                self._add_to_outline(text[at:quote], _count_values(short[0]))
                if quote < end:
                    self._open_string = ""
            elif (quote := masked.find('"', at, end)) >= 0:
                self._add_to_string(text[at:quote])
                self._close_string()
            else:
                self._add_to_string(text[at:end])
                return
            at = quote + 1

    def _add_to_outline(self, text: str, values: int = 0) -> None:
        self._count(values=values, text=len(text))
        self._outline.append(text)
        self._held_bytes += _OUTLINE_COPIES * sys.getsizeof(text)

    def _add_to_string(self, escaped: str) -> None:
        piece, text = json.loads(f'"{escaped}"'), self._open_string or ""
        if not (text.isascii() and piece.isascii()):
            # This is no media. One such character can make a whole string four times as large.
            limits.check_unparsed(0, len(text) + len(piece))
        # With no other reference to `text`, CPython extends it in place and does not copy it.
        self._open_string = None
        text += piece
        self._open_string = text

    def _close_string(self) -> None:
        placeholder = secrets.token_hex(12)
        self._strings[placeholder] = self._open_string or ""
        self._held_bytes += sys.getsizeof(self._open_string)
        self._open_string = None
        self._add_to_outline(f'"{placeholder}"')

    def _count(self, *, values: int = 0, text: int = 0) -> None:
        self.values += values
        self._text += text
        limits.check_unparsed(self.values, self._text)


def _count_values(masked: str) -> int:
    outside_strings = masked.split('"')[::2]
    separators = sum(map("".join(outside_strings).count, ",[{"))
    # A value has at most two strings, with its key. More are an error, which is found later.
    return max(separators, (len(outside_strings) - 1) // 2)


def loads(document: str | bytes) -> Any:
    try:
        return json.loads(document)
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from None


def _not_json(error: Exception) -> InvalidRequest:
    if isinstance(error, RecursionError):
        return InvalidRequest(f"The body has over {limits.MAX_JSON_DEPTH} levels of nesting.")
    reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error).partition(";")[0]
    return InvalidRequest(f"The body is not valid JSON: {reason}.")
