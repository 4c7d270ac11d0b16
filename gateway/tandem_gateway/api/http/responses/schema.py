"""The body of a request to /v1/responses."""

# Pydantic copies a default, but ruff cannot see that these classes are its models.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from tandem_gateway.api.http import dialects, schema
from tandem_gateway.api.http.schema import Fields, Int32, List, Text, or_string

_NO_STATE = (
    "Tandem stores no responses. Send the whole conversation in input: the earlier input, the "
    "items of each earlier response's output, and then the new items"
)
_LABELS = frozenset({"id", "status"})
_DIRECT_CALLS: dialects.Refusals = {
    "caller": (({"type": "direct"},), "The model calls functions directly"),
    "namespace": (("",), "Functions have no namespaces"),
    "async": ((False,), ""),
}


def _as_chat_part(given: Any) -> Any:
    """`dialects.standard_part` does the rest."""
    if not isinstance(given, dict):
        return given
    part = {name: value for name, value in given.items() if value is not None}
    match part:
        case {"type": "output_text"}:
            return {name: part[name] for name in part.keys() - {"logprobs", "parsed"}}
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": "input_file", "file_url": url, **others} if "file_data" not in others:
            return {"type": "file", "file": others | {"file_data": url}}
        case {"type": "input_file", **others} | {"type": "input_image", **others} if (
            "image_url" not in others
        ):
            return {"type": "file", "file": others}
    return part


Content = Annotated[
    List[Annotated[schema.Part, BeforeValidator(_as_chat_part)]],
    or_string(list[dict[str, Any]], lambda text: [text]),
]


class MessageItem(Fields):
    ignored = _LABELS | dialects.CACHE_HINTS | {"phase", "name"}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []


class ReasoningText(Fields):
    type: Literal["reasoning_text", "summary_text"]
    text: Text


class ReasoningItem(Fields):
    ignored = _LABELS
    unsupported: ClassVar = {"encrypted_content": (("",), "Only its own provider can read it")}

    type: Literal["reasoning"]
    content: List[ReasoningText] = []
    summary: List[ReasoningText] = []


class FunctionCallItem(schema.FunctionCall):
    ignored = schema.FunctionCall.ignored | _LABELS
    unsupported = _DIRECT_CALLS

    type: Literal["function_call"]
    call_id: Text


class FunctionCallOutputItem(Fields):
    ignored = _LABELS | {"name"}
    unsupported = _DIRECT_CALLS

    type: Literal["function_call_output"]
    call_id: Text
    output: Content


Item = MessageItem | ReasoningItem | FunctionCallItem | FunctionCallOutputItem
_ITEMS: dict[str, type[Item]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionCallOutputItem,
}


def _item(given: Any) -> Item:
    if not isinstance(given, dict):
        raise ValueError("an item must be an object")
    kind = str(given.get("type") or ("item_reference" if [*given] == ["id"] else "message"))
    if kind == "item_reference":
        raise dialects.refused("id", f"names a stored item. {_NO_STATE}")
    if kind not in _ITEMS:
        raise dialects.refused("type", f"must be one of {', '.join(_ITEMS)}")
    return _ITEMS[kind].model_validate(given)


def _only_functions(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type", "function") != "function":
        raise dialects.refused("type", "must be function. Tandem has no built-in or custom tools")
    return given


class FunctionTool(schema.Function):
    ignored = schema.Function.ignored | {"output_schema"}
    unsupported: ClassVar = {
        "defer_loading": ((False,), ""),
        "allowed_callers": ((["direct"],), "The model calls functions directly"),
    }

    type: Literal["function"] = "function"


class NamedFunction(schema.FunctionName):
    type: Literal["function"]


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[List[NamedFunction], Field(min_length=1)]


Choice = Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions


def _tool_choice(given: Any) -> Any:
    if given in ("none", "auto", "required"):
        return given
    if not isinstance(given, dict):
        raise ValueError("give none, auto, required or an object")
    if given.get("type") == "allowed_tools":
        return AllowedFunctions.model_validate(given)
    return NamedFunction.model_validate(_only_functions(given))


class TextFormat(Fields):
    ignored = frozenset({"description", "strict"})  # Every schema is enforced.

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Text | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(Fields):
    format: TextFormat = TextFormat()
    verbosity: Text | None = None


class ReasoningOptions(Fields):
    ignored = frozenset({"summary", "generate_summary"})  # The whole reasoning is returned.
    unsupported: ClassVar = {
        "context": (("auto",), "The chat template decides which reasoning the model sees again"),
        "mode": (("standard",), ""),
    }

    effort: Text | None = None


class ResponsesBody(schema.AnswerSettings):
    """Also takes the options that /v1/chat/completions has beyond OpenAI's."""

    # max_tool_calls counts only built-in tools. With any `truncation`, a long prompt is refused.
    ignored = (dialects.IGNORED_IN_BODY - {"metadata"}) | {
        *("stream_options", "max_tool_calls", "truncation")
    }
    unsupported = dialects.REFUSED_IN_BODY | {
        "previous_response_id": (("",), _NO_STATE),
        "conversation": ((), _NO_STATE),
        "prompt": ((), "Tandem stores no prompts. Send the text in instructions or input"),
        "background": ((False,), "Tandem stores no responses. Wait for the answer, or stream it"),
        "context_management": (([],), "Tandem never shortens a conversation"),
        "max_tokens": ((), "This route calls it max_output_tokens"),
        "messages": ((), "This route takes the conversation in input"),
        "response_format": ((), "This route takes it in text.format"),
    }
    conversation_field = "input"

    input: Annotated[
        List[Annotated[Item, PlainValidator(_item, Item)]],
        or_string(list[Item], lambda text: [{"role": "user", "content": text}]),
    ] = []
    instructions: Text | None = None
    max_output_tokens: Int32 | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: List[Annotated[FunctionTool, BeforeValidator(_only_functions)]] = []
    tool_choice: Annotated[Choice, PlainValidator(_tool_choice, Choice)] = "auto"
    include: List[str] = []
    metadata: dict[Text, Text] = {}
