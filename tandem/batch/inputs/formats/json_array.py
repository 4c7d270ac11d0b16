"""Reads a JSON array one item at a time. An item is an object, or a file's path.

The libraries that stream JSON do not keep a number's text, so the standard decoder reads each item.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.inputs.formats import json_lines
from tandem.batch.inputs.formats.streams import CHUNK_BYTES, Stream, check_text
from tandem.batch.inputs.formats.types import InputFile, Record

_TOKEN = re.compile(r"[^\s\ufeff]")
_LONGEST_WORD = len("-Infinity")  # A fault this near the buffer's end may only need more text.


def read(file: InputFile, stream: Stream) -> Iterator[Record]:
    array = _Scanner(file, stream)
    while array.peek():  # Arrays may follow each other, as `cat` joins them.
        array.take("[", "there is text after the end of the array")
        while array.peek() != "]":
            line, item = array.line, array.value()
            if type(item) is str:
                item = {file.column or "path": item}
            if not isinstance(item, dict):
                raise BatchError(f"{file}, line {line}: a row must be an object, or a file's path.")
            yield json_lines.record(file, line, item)
            if array.peek() != "]":
                array.take(",", "a comma is missing")
        array.take("]", "")


class _Scanner:
    def __init__(self, file: InputFile, stream: Stream) -> None:
        self.line = 1
        self._file, self._source = file, stream.text
        self._text, self._at = "", 0

    def peek(self) -> str:
        """Skips white space. Returns "" at the end of the file."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(token.start())
        return token[0]

    def take(self, mark: str, complaint: str) -> None:
        if (found := self.peek()) != mark:
            raise self._error(complaint if found else None)
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = exact_json.parse_prefix(self._text, self._at)
            except json.JSONDecodeError as error:
                is_at_end = error.pos >= len(self._text) - _LONGEST_WORD
                is_open_string = error.msg.startswith("Unterminated")
                if (is_at_end or is_open_string) and self._read_more():
                    continue
                is_cut = (is_at_end or is_open_string) and not self._text.rstrip().endswith("]")
                self._move(error.pos)
                raise self._error(None if is_cut else error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error)) from None
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        # Doubling keeps the time for a long item linear.
        if more := self._source.read(max(CHUNK_BYTES, len(rest))):
            self._text, self._at = rest + more, 0
            check_text(self._text, self._file, self.line)
        return bool(more)

    def _error(self, cause: str | None) -> BatchError:
        cause = cause or "it is cut off before its closing ]"
        return BatchError(f"{self._file}, line {self.line}: this is not a JSON array: {cause}.")
