"""How models write a tool call. The prompt, the grammar and the parser all follow one entry."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from tandem_core.model.escaping import MEDIA_MARK

_TAG = re.compile(r"<[^<>]+>")


class Tags(NamedTuple):
    """The text around one argument. A string has no quotes there, and other values are JSON."""

    before_key: str
    before_value: str
    after_value: str


class Marker(NamedTuple):
    text: str
    token_id: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """A call is `start`, `before_name`, the name, `after_name`, the arguments and `end`."""

    start: str = "<tool_call>"
    before_name: str
    after_name: str
    tags: Tags | None = None  # Without tags, the arguments are one JSON object.
    end: str
    separator: str = "\n"
    before_result: str = "<tool_response>\n"
    after_result: str = "\n</tool_response>"
    # Such a model copies an example but follows no instruction, and it repeats itself. It gets
    # another prompt, limits on its arguments, and one round of calls for each question.
    for_small_model: bool = False
    max_calls: int | None = None  # In one answer.
    # Filled in by `with_marks`.
    marks: Mapping[str, Marker] = field(default_factory=dict)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        body = json.dumps(arguments, ensure_ascii=False)
        if tags := self.tags:
            body = ""
            for key, value in arguments.items():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                body += tags.before_key + key + tags.before_value + text + tags.after_value
        return self.start + self.before_name + name + self.after_name + body + self.end

    def with_marks(self, markers: Mapping[str, int]) -> Self:
        """Replaces each tag that is a marker of the tokenizer with a mark, which is a surrogate.

        No valid text has a surrogate. So neither a user nor the model can spell such a tag.
        """
        found: dict[str, str] = {}

        def mark(tag: re.Match[str]) -> str:
            if tag[0] not in markers:
                return tag[0]
            return found.setdefault(tag[0], chr(ord(MEDIA_MARK) - 1 - len(found)))

        names = ("start", "before_name", "after_name", "end", "before_result", "after_result")
        changes: dict[str, Any] = {name: _TAG.sub(mark, getattr(self, name)) for name in names}
        if self.tags:
            changes["tags"] = Tags(*(_TAG.sub(mark, text) for text in self.tags))
        marks = {mark: Marker(text, markers[text]) for text, mark in found.items()}
        return replace(self, **changes, marks=marks)

    def without_marks(self, text: str) -> str:
        for mark, marker in self.marks.items():
            text = text.replace(mark, marker.text)
        return text


# Qwen2.5-VL, Qwen3-VL and InternVL.
JSON = ToolFormat(before_name='\n{"name": "', after_name='", "arguments": ', end="}\n</tool_call>")
GLM_4_5 = ToolFormat(
    before_name="",
    after_name="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    end="</tool_call>",
)
QWEN_3_5 = ToolFormat(
    before_name="\n<function=",
    after_name=">\n",
    tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    end="</function>\n</tool_call>",
)
# SmolVLM2 was not trained with tools. It never writes a tag, but it does begin a JSON object.
BARE_JSON = ToolFormat(
    start="{",
    before_name='"name": "',
    after_name='", "arguments": ',
    end="}",
    before_result="Result: ",
    after_result="",
    for_small_model=True,
    max_calls=4,
)
# A chat template that writes calls in one of these decides the format, whatever the family is.
TEMPLATE_FORMATS = (JSON, GLM_4_5, QWEN_3_5)
