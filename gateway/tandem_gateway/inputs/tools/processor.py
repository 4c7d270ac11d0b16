"""Checks a request's tools, and decides which ones the model sees and which it may call."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from tandem_core.errors import InvalidRequest, did_you_mean
from tandem_core.model.checkpoint import Json
from tandem_core.model.tool_formats import ToolFormat
from tandem_core.text.reasoning import Reasoning
from tandem_core.v1.decoder_pb2 import LarkGrammar
from tandem_core.v1.gateway_pb2 import Completion, Tool
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_gateway.inputs.tools import narrowing, schemas
from tandem_gateway.inputs.tools.grammar import CallGrammar
from tandem_gateway.inputs.tools.messages import called_since_last_question, parse_object
from tandem_gateway.inputs.tools.prompt import NO_TOOLS, ShownTools
from tandem_gateway.outputs.tool_parser import CallSyntax

_MODES = ("auto", "none", "required")
# A name stands in JSON and between tags, with no escapes.
_NAME = re.compile(r'[^"\\<>]{1,256}')
_MAX_SUGGESTED = 64  # Comparing 512 longer names can take seconds.


@dataclass(frozen=True, slots=True)
class CheckedTools:
    shown: ShownTools = NO_TOOLS
    # These two are set if the answer may have calls.
    grammar: LarkGrammar | None = None
    syntax: CallSyntax | None = None


class ToolProcessor:
    def __init__(
        self, format: ToolFormat, marker_ids: Collection[int], reasoning: Reasoning | None
    ) -> None:
        self._format = format
        self._marker_ids = frozenset(marker_ids)
        # A second round of reasoning would hide a call from the parser, but not from the grammar.
        self._markers_in_text = self._marker_ids - {reasoning.start_id if reasoning else None}

    def check(self, completion: Completion, sampling: Sampling) -> CheckedTools:
        """If the model sees tools that it may not call, this adds to `sampling.logit_bias`."""
        functions = _functions_of(completion)
        mode, names = _choice_of(completion, functions)
        if self._format.for_small_model:
            mode, names = _for_small_model(completion, mode, names)
            functions = {name: functions[name] for name in names if mode != "none"}
        if not functions:
            return CheckedTools()
        shown = ShownTools(list(functions.values()), may_be_called=mode != "none")
        if mode == "none":
            if start := self._format.marks.get(self._format.start):
                sampling.logit_bias[start.token_id] = -100
            return CheckedTools(shown)
        for field in ("min_tokens", "ignore_eos"):
            if getattr(sampling, field):
                raise InvalidRequest(
                    f"{field} cannot go with tools, because a call says where the answer ends. "
                    'Leave it out, or set tool_choice to "none".',
                    param=field,
                )
        narrowed, changes = {}, {}
        strict = {tool.name for tool in completion.tools if tool.strict}
        for name in names:
            narrowed[name], changes[name] = narrowing.narrowed(
                functions[name]["parameters"],
                with_limits=self._format.for_small_model,
                may_drop=completion.tool_choice.mode != "required" and name not in strict,
            )
        grammar = CallGrammar(self._format, narrowed, is_parallel=_is_parallel(completion))
        if mode == "required":
            source = grammar.calls_only()
        elif sampling.json_schema:
            source = grammar.calls_or_json(parse_object(sampling.json_schema, "response_format"))
        else:
            source = grammar.calls_after_text(self._markers_in_text - {*sampling.stop_token_ids})
        text_may_lead = mode == "auto" and not sampling.json_schema
        syntax = CallSyntax(self._format, self._marker_ids, grammar.values, text_may_lead, changes)
        is_begun = completion.continue_final_message
        lark = LarkGrammar(source=source, param="tools", is_answer_begun=is_begun)
        return CheckedTools(shown, lark, syntax)


def _functions_of(completion: Completion) -> dict[str, Json]:
    functions: dict[str, Json] = {}
    for index, tool in enumerate(completion.tools):
        path = f"tools[{index}].function"
        if not (_NAME.fullmatch(tool.name) and tool.name.isprintable()):
            raise InvalidRequest(
                f'{path}.name must have 1 to 256 printable characters, and none of " \\ < >.',
                param=f"{path}.name",
            )
        if tool.name in functions:
            raise InvalidRequest(f"Two tools have the name {tool.name!r}.", param=f"{path}.name")
        functions[tool.name] = _function_of(tool, f"{path}.parameters")
    return functions


def _function_of(tool: Tool, param: str) -> Json:
    parameters = parse_object(tool.parameters, param) or {"type": "object", "properties": {}}
    if schemas.resolved(parameters, parameters).get("type", "object") not in ("object", ["object"]):
        raise InvalidRequest(f'{param} must have the type "object".', param=param)
    description = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **description, "parameters": parameters}


def _choice_of(completion: Completion, functions: Collection[str]) -> tuple[str, list[str]]:
    """Returns the mode, and the functions that the request lets the model call."""
    mode, names = completion.tool_choice.mode or "auto", completion.tool_choice.names
    if mode not in _MODES:
        raise InvalidRequest(
            f"tool_choice is {mode[:100]!r}. Use one of {', '.join(_MODES)}.", param="tool_choice"
        )
    if mode == "required" and not functions:
        raise InvalidRequest("tool_choice asks for a call, but tools is empty.", param="tools")
    for name in names:
        if name not in functions:
            short = [each for each in functions if len(each) <= _MAX_SUGGESTED]
            raise InvalidRequest(
                f"tool_choice names {name[:256]!r}, which is not in tools."
                + did_you_mean(name[:256], short),
                param="tool_choice",
            )
    return mode, list(dict.fromkeys(names or functions))


def _for_small_model(completion: Completion, mode: str, names: list[str]) -> tuple[str, list[str]]:
    """Such a model would make the same call again after each result, and an agent never end."""
    called = called_since_last_question(completion.messages)
    if mode == "auto" and called:
        return "none", names
    if mode == "auto" and completion.sampling.json_schema:
        mode = "required"  # Its calls begin as its JSON answers do.
    return mode, [name for name in names if name not in called] or names


def _is_parallel(completion: Completion) -> bool:
    choice = completion.tool_choice
    if choice.mode == "required" and len(choice.names) == 1:
        return False
    return completion.parallel_tool_calls or not completion.HasField("parallel_tool_calls")
