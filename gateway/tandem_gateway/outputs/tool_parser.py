"""Separates a model's tool calls from its text, token by token. The arguments become JSON.

The grammar has made every call well formed, so the parser checks nothing.
"""

import json
import secrets
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from tandem_core.model.escaping import MEDIA_MARK
from tandem_core.model.tool_formats import Tags, ToolFormat
from tandem_core.v1.gateway_pb2 import Delta
from tandem_gateway.outputs.tool_warnings import SchemaChanges

# It follows the text of every other marker, because a call's start cannot span a marker.
_BREAK = MEDIA_MARK
T = TypeVar("T")
_Reading = Generator[None, None, T]  # It yields when it needs more text.


class Value(Enum):
    """How an argument is written between tags."""

    JSON = auto()
    TEXT = auto()
    TEXT_OR_NULL = auto()


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """What the parser must know about a request's grammar."""

    format: ToolFormat  # With marks.
    marker_ids: Collection[int]
    # By function and key. A function whose arguments are one JSON object has no entry.
    values: Mapping[str, Mapping[str, Value]]
    text_may_lead: bool  # Otherwise an answer that begins with text has no call.
    changes: Mapping[str, SchemaChanges]  # By function.


class ToolCallParser:
    def __init__(self, syntax: CallSyntax) -> None:
        self.has_whole_calls = False  # There are calls, and none is unfinished.
        self.warnings: list[str] = []
        self._syntax = syntax
        self._format = syntax.format
        self._marks = {marker.token_id: mark for mark, marker in syntax.format.marks.items()}
        self._unread = ""
        self._content = ""  # Its trailing white space is sent only if more text follows.
        self._is_in_content = True
        self._count = 0
        self._arguments: list[str] = []  # The pieces of the current call's JSON.
        self._delta = Delta()
        self._reading = self._read_answer()

    def add(self, token_id: int, text: str | None, delta: Delta) -> str:
        """Adds the calls to `delta`, and returns the rest. `text` is None for a hidden token."""
        if text is not None and token_id in self._marks:
            self._unread += self._marks[token_id]
        else:
            breaks = self._syntax.text_may_lead and token_id in self._syntax.marker_ids
            self._unread += (text or "") + (_BREAK if breaks else "")
        self._delta = delta
        next(self._reading)
        content = self._content.rstrip()
        self._content = self._content[len(content) :] if self._is_in_content else ""
        return content

    def flush(self, last_text: str) -> str:
        """Returns the text that was held back, unless it belongs to an unfinished call."""
        if self._is_in_content:
            self._add_content(self._unread + last_text)
        return self._content

    def _read_answer(self) -> _Reading[None]:
        format = self._format
        if not self._syntax.text_may_lead:
            while len(head := self._unread.lstrip()) < len(format.start):
                yield
            while not head.startswith(format.start):  # Then all the rest is text too.
                self._add_content(self._take(len(self._unread)))
                yield
        yield from self._pass_on(format.start, self._add_content)
        self._is_in_content = False
        while True:
            yield from self._read_call()
            self.has_whole_calls = True
            yield from self._read(format.start)
            self.has_whole_calls = False

    def _read_call(self) -> _Reading[None]:
        format = self._format
        yield from self._read(format.before_name)
        name = yield from self._read(format.after_name)
        self._delta.tool_calls.add(index=self._count, id=f"call_{secrets.token_hex(12)}", name=name)
        if format.tags and name in self._syntax.values:
            yield from self._read_tagged(format.tags, self._syntax.values[name])
        else:
            yield from self._read_object()
        yield from self._read(format.end)
        if changes := self._syntax.changes.get(name):
            self.warnings += changes.warnings(f"Call {self._count + 1}", "".join(self._arguments))
        self._arguments.clear()
        self._count += 1
        if self._count == format.max_calls:
            warning = f"The answer may be cut: it has {self._count} calls, which is Tandem's limit."
            self.warnings.append(warning)

    def _read_object(self) -> _Reading[None]:
        depth, is_in_string, is_escaped = 0, False, False
        while True:
            for at, character in enumerate(self._unread):
                if is_escaped or character == "\\":
                    is_escaped = not is_escaped
                elif character == '"':
                    is_in_string = not is_in_string
                elif character in "{}" and not is_in_string:
                    depth += 1 if character == "{" else -1
                    if not depth:
                        self._add_arguments(self._take(at + 1))
                        return
            self._add_arguments(self._take(len(self._unread)))
            yield

    def _read_tagged(self, tags: Tags, values: Mapping[str, Value]) -> _Reading[None]:
        self._add_arguments("{")
        separator = ""
        while True:
            while not self._unread.startswith((tags.before_key, self._format.end)):
                yield
            if self._unread.startswith(self._format.end):
                self._add_arguments("}")
                return
            self._take(len(tags.before_key))
            key = yield from self._read(tags.before_value)
            self._add_arguments(f"{separator}{_quoted(key)}: ")
            separator = ", "
            match values.get(key, Value.JSON):  # The decoder refuses a resumed answer's wrong key.
                case Value.JSON:
                    yield from self._pass_on(tags.after_value, self._add_arguments)
                case Value.TEXT:
                    self._add_arguments('"')
                    yield from self._pass_on(tags.after_value, self._add_to_string)
                    self._add_arguments('"')
                case Value.TEXT_OR_NULL:
                    text = yield from self._read(tags.after_value)
                    self._add_arguments(text if text == "null" else _quoted(text))

    def _read(self, ending: str) -> _Reading[str]:
        """Returns the text before `ending`, and drops `ending`."""
        pieces: list[str] = []
        yield from self._pass_on(ending, pieces.append)
        return "".join(pieces)

    def _pass_on(self, ending: str, add: Callable[[str], None]) -> _Reading[None]:
        """Gives `add` the text before `ending` as it arrives, and drops `ending`."""
        while ending not in self._unread:
            held = max(size for size in range(len(ending)) if self._unread.endswith(ending[:size]))
            add(self._take(len(self._unread) - held))
            yield
        add(self._take(self._unread.index(ending)))
        self._take(len(ending))

    def _take(self, size: int) -> str:
        taken, self._unread = self._unread[:size], self._unread[size:]
        return taken

    def _add_content(self, text: str) -> None:
        self._content += self._format.without_marks(text).replace(_BREAK, "")

    def _add_to_string(self, text: str) -> None:
        self._add_arguments(_quoted(text)[1:-1])

    def _add_arguments(self, text: str) -> None:
        if not text:
            return
        calls = self._delta.tool_calls
        if not calls or calls[-1].index != self._count:
            calls.add(index=self._count)
        calls[-1].arguments += text
        self._arguments.append(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
