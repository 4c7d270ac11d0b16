"""Checks the tool calls and the results in a conversation, and gives them to the template."""

import itertools
import json
from collections.abc import Iterable, Sequence

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Json
from tandem_core.v1.gateway_pb2 import Message


def parse_object(text: str, param: str) -> Json:
    """An empty text counts as an empty object."""
    try:
        value = json.loads(text if text.strip() else "{}")
        # encode() refuses a lone surrogate, which could pass for a mark or an escape.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{param} is not valid JSON: {error}.", param=param) from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{param} must be a JSON object.", param=param)
    return value


def tool_fields_of(message: Message, index: int) -> Json:
    """The fields of a message as transformers' templates read them, with parsed arguments."""
    if not (message.tool_calls or message.tool_call_id):
        return {}
    for field, role in (("tool_calls", "assistant"), ("tool_call_id", "tool")):
        if getattr(message, field) and message.role != role:
            raise InvalidRequest(
                f"messages[{index}] has {field}, which only a message with the role {role} takes.",
                param=f"messages[{index}].{field}",
            )
    if message.tool_call_id:
        return {"tool_call_id": message.tool_call_id}
    calls = []
    for at, call in enumerate(message.tool_calls):
        param = f"messages[{index}].tool_calls[{at}].function.arguments"
        function = {"name": call.name, "arguments": parse_object(call.arguments, param)}
        calls.append({"id": call.id, "type": "function", "function": function})
    return {"tool_calls": calls}


def order_of(messages: Sequence[Message]) -> list[int]:
    """The indices of the messages, with results in the order of their calls.

    Templates show no ids, so the model can match a result to its call only by its place.
    """
    order: list[int] = []
    for are_results, grouped in itertools.groupby(
        range(len(messages)), lambda at: messages[at].role == "tool"
    ):
        group = list(grouped)
        if are_results and order:
            places = {call.id: at for at, call in enumerate(messages[order[-1]].tool_calls)}
            group.sort(key=lambda at: places.get(messages[at].tool_call_id, len(places)))
        order += group
    return order


def user_follows_result(roles: Iterable[str]) -> bool:
    """OpenAI's results hold only text, so clients send a tool's picture in a last user message."""
    return [role for role in roles if role not in ("system", "developer")][-2:] == ["tool", "user"]


def called_since_last_question(messages: Sequence[Message]) -> set[str]:
    follows_result = user_follows_result(message.role for message in messages)
    if follows_result and any(part.HasField("media") for part in messages[-1].parts):
        messages = messages[:-1]
    latest = itertools.takewhile(lambda message: message.role != "user", reversed(messages))
    return {call.name for message in latest for call in message.tool_calls}
