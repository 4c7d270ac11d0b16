"""Converts tools, tool_choice and tool calls from OpenAI's forms to protobuf messages."""

import json
from collections.abc import Mapping
from typing import Any

from tandem.client.results import ToolCall
from tandem_core.v1 import gateway_pb2 as pb


def tool_of(given: Any) -> pb.Tool:
    match given:
        case {"function": {"name": _}} if given.get("type", "function") == "function":
            fields = dict(given["function"])
            if unknown := fields.keys() - {"name", "description", "parameters", "strict"}:
                raise ValueError(f"a function has no field {min(unknown)!r}")
            if fields.get("parameters") is not None:
                fields["parameters"] = json.dumps(dict(fields["parameters"]))
            return pb.Tool(**fields)
    raise ValueError('each tool must be {"type": "function", "function": {"name": ...}}')


def choice_of(given: Any) -> pb.ToolChoice:
    match given:
        case str(mode):
            return pb.ToolChoice(mode=mode)
        case {"function": {"name": name}}:
            return pb.ToolChoice(mode="required", names=[name])
        case {"allowed_tools": {"mode": mode, "tools": [*tools]}} if tools:
            return pb.ToolChoice(mode=mode, names=[tool_of(tool).name for tool in tools])
    raise ValueError('give a mode, or {"type": "function", "function": {"name": ...}}')


def call_of(given: ToolCall | Mapping[str, Any]) -> pb.ToolCall:
    if isinstance(given, ToolCall):
        return pb.ToolCall(id=given.id, name=given.name, arguments=given.arguments)
    function = given["function"]
    arguments = function.get("arguments") or ""
    text = arguments if isinstance(arguments, str) else json.dumps(dict(arguments))
    return pb.ToolCall(id=given.get("id", ""), name=function["name"], arguments=text)
