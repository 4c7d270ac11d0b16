"""Converts the body of /v1/responses to that of a chat request, and its errors back."""

import re
from collections.abc import Sequence

from tandem_core.errors import InvalidRequest, TandemError
from tandem_core.model.checkpoint import Json
from tandem_gateway.api.http import schema as chat
from tandem_gateway.api.http.responses import schema

_CHAT_NAMES = re.compile(r"\bmessages\[(\d{1,9})\](\.content)?|\b(max_tokens|response_format)\b")
_OWN_NAMES = {
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "messages": "input",
}


def chat_body_of(body: schema.ResponsesBody) -> tuple[chat.ChatBody, list[str]]:
    """Also returns the path of each message's content in `body`."""
    messages, paths = _messages(body)
    if not messages:
        raise InvalidRequest("input is empty.", param="input")
    shared = {name: getattr(body, name) for name in chat.AnswerSettings.model_fields}
    translated = chat.ChatBody(
        messages=[],
        max_completion_tokens=body.max_output_tokens,
        response_format=_response_format(body.text.format),
        verbosity=body.text.verbosity,
        reasoning_effort=body.reasoning.effort,
        logprobs=bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        tools=[chat.Tool(function=tool) for tool in body.tools],
    )
    choice = _tool_choice(body.tool_choice)
    return translated.model_copy(
        update=shared | {"messages": messages, "tool_choice": choice}
    ), paths


def in_own_terms(error: TandemError, paths: Sequence[str]) -> TandemError:
    """Renames the fields of the chat request that an error names."""

    def renamed(found: re.Match[str]) -> str:
        if found[3]:
            return _OWN_NAMES[found[3]]
        if int(found[1]) >= len(paths):
            return found[0]
        path = paths[int(found[1])]
        return path if found[2] else path.partition(".")[0]

    if error.http_status != InvalidRequest.http_status:
        return error
    param = _OWN_NAMES.get(error.param) or _CHAT_NAMES.sub(renamed, error.param)
    return type(error)(_CHAT_NAMES.sub(renamed, str(error)), param=param)


def _messages(body: schema.ResponsesBody) -> tuple[list[chat.Message], list[str]]:
    messages: list[chat.Message] = []
    paths: list[str] = []
    for index, item in enumerate(body.input):
        if not (messages and _is_same_turn(messages[-1], item)):
            messages.append(chat.Message(role=getattr(item, "role", "assistant")))
            paths.append(f"input[{index}].content")
        message = messages[-1]
        match item:
            case schema.MessageItem():
                message.content, paths[-1] = item.content, f"input[{index}].content"
            case schema.ReasoningItem():
                texts = (part.text for part in item.content or item.summary)
                message.reasoning_content = "\n\n".join(texts)
            case schema.FunctionCallItem():
                message.tool_calls.append(chat.ToolCall(id=item.call_id, function=item))
            case schema.FunctionCallOutputItem():
                message.role, message.tool_call_id = "tool", item.call_id
                message.content, paths[-1] = item.output, f"input[{index}].output"
    if body.instructions:
        # Some chat templates take only one system message.
        if messages and messages[0].role in ("system", "developer"):
            messages[0].content.insert(0, _text(f"{body.instructions}\n\n"))
        else:
            messages.insert(0, chat.Message(role="system", content=[_text(body.instructions)]))
            paths.insert(0, "instructions")
    return messages, paths


def _is_same_turn(message: chat.Message, item: schema.Item) -> bool:
    """An assistant's reasoning, text and calls are several items, but one message."""
    if message.role != "assistant":
        return False
    if isinstance(item, schema.MessageItem):
        is_begun = bool(message.reasoning_content or message.tool_calls)
        return item.role == "assistant" and is_begun and not message.content
    return isinstance(item, schema.FunctionCallItem)


def _text(text: str) -> chat.TextPart:
    return chat.TextPart(type="text", text=text)


def _response_format(given: schema.TextFormat) -> Json:
    if (given.type == "json_schema") != (given.json_schema is not None):
        message = "text.format must have a schema if its type is json_schema, and only then."
        raise InvalidRequest(message, param="text.format")
    if given.json_schema is None:
        return {"type": given.type}
    return {"type": given.type, "json_schema": {"schema": given.json_schema}}


def _tool_choice(choice: schema.Choice) -> chat.ToolChoice:
    if isinstance(choice, schema.NamedFunction):
        return chat.NamedTool(function=choice)
    if isinstance(choice, schema.AllowedFunctions):
        tools = [chat.NamedTool(function=each) for each in choice.tools]
        allowed = chat.AllowedTools(mode=choice.mode, tools=tools)
        return chat.AllowedToolsChoice(type="allowed_tools", allowed_tools=allowed)
    return choice
