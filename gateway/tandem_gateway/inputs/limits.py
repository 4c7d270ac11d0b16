"""The limits on the lists and the strings of a request. HTTP and gRPC have the same ones."""

import itertools
import re

from tandem_core import contract
from tandem_core.errors import InvalidRequest, MediaTooLarge
from tandem_core.v1.gateway_pb2 import Completion

# These two are checked before a request is parsed, so they bound the parser's time and memory.
MAX_VALUES = 200_000
MAX_TEXT = 16_000_000

MAX_MESSAGES = 10_000
MAX_PARTS = 20_000
MAX_MEDIA_ITEMS = 4096  # An encoder's --max-media-items is lower by default.
MAX_TOKEN_IDS = 32_768  # Enough to ban the tokens of a whole script, such as Chinese.
MAX_RESUMED_TOKENS = 1_000_000
MAX_NAME = 65_536  # Also for a salt and a URL.
MAX_TEMPLATE_KWARGS = 1_000_000
MAX_JSON_DEPTH = 128
MAX_TOOLS = 512
MAX_TOOL_CALLS = 10_000
MAX_TOOL_JSON = 1_000_000  # For all parameters together, and for all arguments together.
MAX_GRAMMAR = 4_000_000
MAX_ANSWER_BYTES = 500_000_000  # If it is not streamed. Sending it needs as much again.

# The closing quote is optional. Otherwise each quote of an open string would start a new search.
_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.?)*+"?|[^"\[\]{}]++', re.DOTALL)


def check_count(count: int, limit: int, what: str, param: str) -> None:
    if count > limit:
        message = f"The request has {count:,} {what}, over the limit of {limit:,}."
        raise InvalidRequest(message, param=param)


def check_unparsed(values: int, text: int) -> None:
    """Takes the counts so far. The rest of the request is not read."""
    if values > MAX_VALUES:
        raise InvalidRequest(
            f"The request has over {MAX_VALUES:,} fields and list items, which is the limit. It "
            f"may have {MAX_MESSAGES:,} messages, with {MAX_PARTS:,} parts in all."
        )
    if text > MAX_TEXT:
        raise InvalidRequest(
            f"Beside its media, the request has over {MAX_TEXT:,} characters, which is the limit."
        )


def check_lists(messages: int, parts: int, logit_bias: int) -> None:
    check_count(messages, MAX_MESSAGES, "messages", "messages")
    check_count(parts, MAX_PARTS, "parts in its messages", "messages")
    check_count(logit_bias, MAX_TOKEN_IDS, "tokens in logit_bias", "logit_bias")


def check_media_items(count: int) -> None:
    if count > MAX_MEDIA_ITEMS:
        raise MediaTooLarge(
            f"The request has over {MAX_MEDIA_ITEMS:,} media items, which is a gateway's limit. "
            "--max-media-items may allow fewer."
        )


def check_answer(size: int) -> None:
    if size > MAX_ANSWER_BYTES:
        raise InvalidRequest(
            f"The answer has grown past {MAX_ANSWER_BYTES:,} bytes, which is the limit without "
            "streaming. Set stream to true, or lower n, max_tokens or top_logprobs.",
            param="stream",
        )


def check_url(url: str) -> None:
    check_count(len(url), MAX_NAME, "characters in a URL", "url")


def check(completion: Completion) -> None:
    """The other checks of a request can be slow, so this one must come first."""
    messages, sampling = completion.messages, completion.sampling
    check_lists(len(messages), sum(len(each.parts) for each in messages), len(sampling.logit_bias))
    media = [part.media for each in messages for part in each.parts if part.HasField("media")]
    check_media_items(len(media))
    contract.check_frames(sum(len(item.frame_sizes) + len(item.frame_urls) for item in media))
    for item in media:
        check_url(max([item.url, *item.frame_urls], key=len))
        check_count(len(item.name), MAX_NAME, "characters in a media item's name", "name")
    for field, text in (
        ("model", completion.model),
        ("cache_salt", completion.cache_salt),
        ("resume.fingerprint", completion.resume.fingerprint),
        ("role", max((each.role for each in messages), key=len, default="")),
    ):
        check_count(len(text), MAX_NAME, f"characters in {field}", field)
    check_count(len(sampling.stop_token_ids), MAX_TOKEN_IDS, "stop_token_ids", "stop_token_ids")
    check_count(resumed_tokens(completion), MAX_RESUMED_TOKENS, "tokens in resume", "resume")
    for field, text, limit in (
        ("chat_template_kwargs", completion.chat_template_kwargs, MAX_TEMPLATE_KWARGS),
        ("response_format", sampling.json_schema, contract.MAX_SCHEMA_CHARACTERS),
    ):
        if text:
            check_count(len(text), limit, f"characters in {field}", field)
            check_count(_depth_of(text), MAX_JSON_DEPTH, f"levels of nesting in {field}", field)
    _check_tools(completion)


def _check_tools(completion: Completion) -> None:
    calls = [call for message in completion.messages for call in message.tool_calls]
    check_count(len(completion.tools), MAX_TOOLS, "tools", "tools")
    check_count(len(completion.tool_choice.names), MAX_TOOLS, "names in tool_choice", "tool_choice")
    check_count(len(calls), MAX_TOOL_CALLS, "tool calls in its messages", "messages")
    parameters = [tool.parameters for tool in completion.tools]
    longest = max(map(len, parameters), default=0)
    most = contract.MAX_SCHEMA_CHARACTERS
    check_count(longest, most, "characters in a tool's parameters", "tools")
    for param, what, texts in (
        ("tools", "the tools' parameters", parameters),
        ("messages", "the tool calls' arguments", [call.arguments for call in calls]),
    ):
        if texts:
            check_count(sum(map(len, texts)), MAX_TOOL_JSON, f"characters in {what}", param)
            depth = max(map(_depth_of, texts))
            check_count(depth, MAX_JSON_DEPTH, f"levels of nesting in {what}", param)


def tool_characters(completion: Completion) -> int:
    """Of the JSON that must be parsed."""
    arguments = (call.arguments for each in completion.messages for call in each.tool_calls)
    return sum(len(tool.parameters) for tool in completion.tools) + sum(map(len, arguments))


def resumed_tokens(completion: Completion) -> int:
    return sum(len(answer.token_ids) for answer in completion.resume.answers)


def _depth_of(json_text: str) -> int:
    brackets = _NOT_BRACKETS.sub("", json_text)
    return max(itertools.accumulate(1 if each in "[{" else -1 for each in brackets), default=0)
