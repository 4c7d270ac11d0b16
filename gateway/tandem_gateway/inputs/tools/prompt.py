"""Shows tools, calls and results to the model, also where its chat template would drop them."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json
from tandem_core.model.escaping import MEDIA_MARK
from tandem_core.model.tool_formats import TEMPLATE_FORMATS, ToolFormat
from tandem_core.text.template import ChatTemplate, Turn
from tandem_gateway.inputs.tools.messages import user_follows_result
from tandem_gateway.inputs.tools.schemas import resolved

_LIST = "# Tools\n\nThese functions exist:\n<tools>\n{}\n</tools>"
_HOW_TO_CALL = "\n\nCall one if it helps you to answer. Write each call in this form:\n{}"
_DEFAULT_SYSTEM_TEXT = "You are a helpful assistant."
# For a small model. It copies values from the example, so that has none.
_EXAMPLE = {"name": "get_time", "description": "Tell the time.", "parameters": {}}
_EXAMPLE_QUESTION = "Functions:\n{}\n\nWhat time is it?"
# Without this, a small model often repeats its call as text, or writes nonsense without end.
_AFTER_RESULTS = "\n\nAnswer in words."


@dataclass(frozen=True, slots=True)
class ShownTools:
    functions: Sequence[Json] = ()  # Each has a name, parameters and perhaps a description.
    may_be_called: bool = False


NO_TOOLS = ShownTools()


class ToolPrompt:
    def __init__(self, template: ChatTemplate, fallback: ToolFormat, markers: Mapping[str, int]):
        """`fallback` is the format for a template that lacks tools."""
        own = _format_in(template)
        self.format = (own or fallback).with_marks(markers)
        self._template_has_tools = own is not None
        self._results_take_media = own is not None and _shows_media_in_results(template)
        system, question = Turn("system", [_text("Probe one")]), Turn("user", [_text("Why?")])
        self._shows_system = "Probe one" in _rendered(template, [system, question])

    def rewrite(self, turns: list[Turn], tools: ShownTools) -> tuple[list[Turn], Json]:
        """Returns the turns and the variables for the template. The media keeps its order."""
        if self._template_has_tools:
            listed = _as_tools(tools.functions)
            turns = turns if self._results_take_media else list(_with_media_after_results(turns))
            return turns, {"tools": listed} if listed else {}
        ends_in_result = _ends_in_result(turns)
        turns = list(self._as_plain_turns(turns))
        if not tools.functions:
            if ends_in_result and self.format.for_small_model:
                turns[-1] = _extended(turns[-1], _AFTER_RESULTS)
            return turns, {}
        if self.format.for_small_model:
            return self._with_example(turns, tools.functions), {}
        return self._with_description(turns, tools), {}

    def _as_plain_turns(self, turns: list[Turn]) -> Iterator[Turn]:
        format = self.format
        for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
            if are_results:
                parts: list[Json] = []
                for turn in group:
                    opening = ("\n" if parts else "") + format.before_result
                    parts += _text(opening), *turn.parts, _text(format.after_result)
                yield Turn("user", parts)
                continue
            for turn in group:
                if calls := [each["function"] for each in turn.tool_fields.get("tool_calls", ())]:
                    written = [format.write(each["name"], each["arguments"]) for each in calls]
                    text = ("\n" if turn.parts else "") + format.separator.join(written)
                    turn = Turn(turn.role, [*turn.parts, _text(text)], turn.reasoning)
                yield turn

    def _with_description(self, turns: list[Turn], tools: ShownTools) -> list[Turn]:
        listed = _as_tools(tools.functions)
        text = _LIST.format("\n".join(json.dumps(each, ensure_ascii=False) for each in listed))
        if tools.may_be_called:
            text += _HOW_TO_CALL.format(self.format.write("function_name", {"key": "value"}))
        role = "system" if self._shows_system else "user"
        if turns[0].role != role:
            turns = [Turn(role, [_text(_DEFAULT_SYSTEM_TEXT)]), *turns]
        return [_extended(turns[0], f"\n\n{text}"), *turns[1:]]

    def _with_example(self, turns: list[Turn], functions: Sequence[Json]) -> list[Turn]:
        """The descriptions come long before the answer, or the model would copy them into it."""
        listed = "\n".join(map(_described, [_EXAMPLE, *functions]))
        question = _EXAMPLE_QUESTION.format(listed) + _reminder([_EXAMPLE])
        answer = self.format.write(str(_EXAMPLE["name"]), {})
        last = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
        turns[last] = _extended(turns[last], _reminder(functions))
        first = 1 if turns[0].role == "system" else 0
        turns[first:first] = Turn("user", [_text(question)]), Turn("assistant", [_text(answer)])
        return turns


def _as_tools(functions: Sequence[Json]) -> list[Json]:
    return [{"type": "function", "function": each} for each in functions]


def _ends_in_result(turns: list[Turn]) -> bool:
    if user_follows_result(turn.role for turn in turns):
        return any(map(_is_media, turns[-1].parts))
    return turns[-1].role == "tool"


def _reminder(functions: Sequence[Json]) -> str:
    return f"\n\nAnswer in JSON, with {' or '.join(map(_signature, functions))}"


def _signature(function: Json) -> str:
    properties = resolved(function["parameters"], function["parameters"]).get("properties")
    return f"{function['name']}({', '.join(properties if isinstance(properties, dict) else ())})"


def _described(function: Json) -> str:
    """Leaves out the types, which the grammar enforces."""
    description = function.get("description")
    heading = _signature(function) + (f": {description}" if description else "")
    details = _descriptions(function["parameters"], function["name"], description)
    return "\n".join([heading, *details])


def _descriptions(value: object, name: str, known: object) -> Iterator[str]:
    """A line for each description in a schema, under the nearest property's name."""
    if isinstance(value, list):
        for item in value:
            yield from _descriptions(item, name, known)
    elif isinstance(value, dict):
        if isinstance(text := value.get("description"), str) and text not in ("", known):
            yield f"- {name}: {text}"
        for keyword, inner in value.items():
            if keyword in ("properties", "$defs", "definitions") and isinstance(inner, dict):
                for key, schema in inner.items():
                    yield from _descriptions(schema, key, known)
            else:
                yield from _descriptions(inner, name, known)


def _with_media_after_results(turns: list[Turn]) -> Iterator[Turn]:
    """Moves the media of tool results to a user message that follows them."""
    for are_results, grouped in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        group = list(grouped)
        if not (are_results and any(p["type"] != "text" for turn in group for p in turn.parts)):
            yield from group
            continue
        for turn in group:
            yield turn._replace(parts=[part for part in turn.parts if not _is_media(part)])
        yield Turn("user", [part for turn in group for part in turn.parts if _is_media(part)])


def _format_in(template: ChatTemplate) -> ToolFormat | None:
    """The format of the template's calls, if it shows the tools, the calls and the results."""
    function = {"name": "probe", "description": "Probe one", "parameters": {"type": "object"}}
    variables = {"tools": _as_tools([function])}
    rendered = _rendered(template, _exchange(_text("Probe two")), variables)
    if "Probe one" not in rendered or "Probe two" not in rendered:
        return None
    squeezed = "".join(rendered.split())
    for format in TEMPLATE_FORMATS:
        if "".join(format.write("probe", {"key": "value"}).split()) in squeezed:
            return format
    return None


def _shows_media_in_results(template: ChatTemplate) -> bool:
    """A template that expects text fails on a list of parts, prints it or skips the media."""
    text = _text("Probe two")
    plain = _rendered(template, _exchange(text))
    for kind in ("image", "video"):
        rendered = _rendered(template, _exchange(text, {"type": kind}))
        is_printed = f"'{kind}'" in rendered or f'"{kind}"' in rendered
        if rendered == plain or is_printed or "Probe two" not in rendered:
            return False
    return True


def _exchange(*result: Json) -> list[Turn]:
    function = {"name": "probe", "arguments": {"key": "value"}}
    call = {"id": "call_0000", "type": "function", "function": function}
    return [
        Turn("user", [_text("Why?")]),
        Turn("assistant", [], tool_fields={"tool_calls": [call]}),
        Turn("tool", list(result), tool_fields={"tool_call_id": call["id"]}),
    ]


def _rendered(template: ChatTemplate, turns: list[Turn], variables: Json | None = None) -> str:
    with suppress(InvalidRequest):
        return template.render(turns, variables)
    return ""


def _extended(turn: Turn, text: str) -> Turn:
    return turn._replace(parts=[*turn.parts, _text(text)])


def _is_media(part: Json) -> bool:
    return bool(part["type"] != "text" or part["text"] == MEDIA_MARK)


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
