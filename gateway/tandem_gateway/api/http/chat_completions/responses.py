"""Converts the messages of tandem.v1 to OpenAI's JSON."""

import json
import secrets
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tandem_core.api import reports
from tandem_core.model.checkpoint import Json
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.api.http.events import EventTemplate, events_of
from tandem_gateway.api.http.schema import ChatBody
from tandem_gateway.telemetry import request_record

_NO_TOKENS = pb.Delta()
_REASONING = ("reasoning_content", "reasoning")  # Some clients read only one of these.
_TOKEN_BYTES = 24  # Half of the memory that a token's id needs while the response is encoded.
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def tokenize_body(tokenized: pb.Tokenized) -> Json:
    return {
        "count": len(tokenized.token_ids),
        "max_model_len": tokenized.max_model_len,
        "media": list(map(reports.media, tokenized.media)),
        "tokens": list(tokenized.token_ids),
    }


@dataclass(slots=True)
class WholeChoice:
    """Collects the deltas of one choice, for a response that is not streamed.

    Logprobs are encoded as they come. As objects they would need several times the memory, and
    encoding them all at the end would block the event loop.
    """

    text: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    token_ids: "array[int]" = field(default_factory=lambda: array("I"))
    logprobs: bytearray = field(default_factory=bytearray)  # The items of a JSON list.
    tool_calls: list[pb.ToolCall] = field(default_factory=list)
    finish_reason: int = 0
    warnings: Sequence[str] = ()

    def add(self, delta: pb.Delta) -> int:
        """Returns the number of bytes that this counts for."""
        text, reasoning, logprobs = delta.text.encode(), delta.reasoning_content.encode(), b""
        if delta.logprobs:
            items = _encode(logprobs_of(delta))[1:-1].encode()
            logprobs = b"," + items if self.logprobs else items
            self.logprobs += logprobs
        self.text += text
        self.reasoning += reasoning
        self.token_ids.extend(token_ids := delta.token_ids)
        if delta.finish_reason:
            self.finish_reason, self.warnings = delta.finish_reason, delta.warnings
        size = len(text) + 2 * len(reasoning) + len(logprobs) + _TOKEN_BYTES * len(token_ids)
        if pieces := delta.tool_calls:
            reports.add_tool_calls(self.tool_calls, pieces)
            size += sum(piece.ByteSize() for piece in pieces)
        return size


class Reply:
    """Builds a chat.completion, or its chunks for a stream."""

    def __init__(self, body: ChatBody, started: pb.Started) -> None:
        self.n = body.n
        self._body = body
        self._started = started
        self._endings: list[Json] = []
        self._has_usage = body.stream_options.continuous_usage_stats
        self._has_token_fields = body.logprobs or body.return_token_ids or self._has_usage
        self._has_tools = bool(body.tools)
        self._usage = pb.Usage()  # So far.
        if self._has_usage:
            counts = vars(request_record.current.get().usage)
            self._usage = pb.Usage(**counts | {"completion_tokens": 0})
        self._templates: dict[tuple[int, tuple[str, ...]], EventTemplate] = {}
        self._envelope = {
            "id": f"chatcmpl-{started.request_id}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": started.model,
            "system_fingerprint": started.fingerprint,
        }

    def whole(self, choices: Sequence[WholeChoice], finished: pb.Finished) -> bytes:
        entries, placeholder = [], secrets.token_hex(12)
        for index, choice in enumerate(choices):
            message: Json = {"role": "assistant", "content": choice.text.decode()}
            if choice.tool_calls:
                message["content"] = message["content"] or None
                message["tool_calls"] = list(map(_tool_call, choice.tool_calls))
            if reasoning := choice.reasoning.decode():
                message |= dict.fromkeys(_REASONING, reasoning)
            logprobs = [placeholder] if choice.logprobs else []
            fields = {"message": message, **_ending(choice)}
            entries.append(self._choice(index, choice.token_ids, logprobs, **fields))
        totals = {"usage": _usage(finished.usage), "timings": reports.timings(finished.timings)}
        outline = _encode(self._envelope | {"choices": entries} | self._prompt_fields() | totals)
        first, *others = outline.encode().split(f'"{placeholder}"'.encode())
        pieces: list[bytes | bytearray] = [first]
        for choice, after in zip(filter(lambda each: each.logprobs, choices), others, strict=True):
            pieces += choice.logprobs, after
        return b"".join(pieces)

    def first_chunks(self) -> list[Json]:
        role = {"role": "assistant", "content": ""}
        chunks = [self._chunk(index, _NO_TOKENS, delta=role) for index in range(self.n)]
        chunks[0] |= self._prompt_fields()
        return chunks

    def events(self, delta: pb.Delta) -> bytes:
        text, reasoning = delta.text, delta.reasoning_content
        has_calls = self._has_tools and delta.tool_calls
        if delta.finish_reason or self._has_token_fields or has_calls or (text and reasoning):
            return events_of(*self._chunks(delta))
        # Most chunks differ only in their text, so the JSON around it is encoded once.
        index, names = key = delta.choice, _REASONING if reasoning else ("content",)
        if key not in self._templates:
            chunk = self._chunk(index, _NO_TOKENS, delta=dict.fromkeys(names, ""))
            self._templates[key] = EventTemplate(chunk, len(names))
        return self._templates[key].event(text or reasoning)

    def _chunks(self, delta: pb.Delta) -> list[Json]:
        texts: Json = (
            dict.fromkeys(_REASONING, delta.reasoning_content) if delta.reasoning_content else {}
        )
        if delta.tool_calls:
            texts["tool_calls"] = list(map(_tool_call_piece, delta.tool_calls))
        # Some clients treat any `content`, even an empty one, as the end of the reasoning.
        if delta.text or not texts:
            texts["content"] = delta.text
        chunks = [self._chunk(delta.choice, delta, delta=texts)]
        if delta.finish_reason:
            ending = self._chunk(delta.choice, _NO_TOKENS, delta={}, **_ending(delta))
            self._endings.append(ending)
            if len(self._endings) < self.n:  # `last_chunks` sends the last one, with the timings.
                chunks.append(ending)
        return chunks

    def last_chunks(self, finished: pb.Finished) -> list[Json]:
        chunks = [self._endings[-1] | {"timings": reports.timings(finished.timings)}]
        if self._body.stream_options.include_usage:
            chunks.append(self._envelope | {"choices": [], "usage": _usage(finished.usage)})
        return chunks

    def _prompt_fields(self) -> Json:
        fields: Json = {"media": list(map(reports.media, self._started.media))}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = list(self._started.prompt_token_ids)
        return fields

    def _chunk(self, index: int, tokens: pb.Delta, **fields: object) -> Json:
        choice = self._choice(index, tokens.token_ids, logprobs_of(tokens), **fields)
        chunk: Json = self._envelope | {"choices": [choice]}
        if self._has_usage:
            self._usage.completion_tokens += len(tokens.token_ids)
            chunk["usage"] = _usage(self._usage)
        return chunk

    def _choice(
        self, index: int, token_ids: Iterable[int], logprobs: Sequence[object], **fields: object
    ) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None, **fields}
        if logprobs:
            choice["logprobs"] = {"content": logprobs}
        if self._body.return_token_ids:
            choice["token_ids"] = list(token_ids)
        return choice


def _ending(last: WholeChoice | pb.Delta) -> Json:
    warnings = {"warnings": list(last.warnings)} if last.warnings else {}
    return {"finish_reason": reports.FINISH_REASONS[last.finish_reason], **warnings}


def _tool_call(call: pb.ToolCall | pb.ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool_call_piece(piece: pb.ToolCallDelta) -> Json:
    """Clients join the strings of all pieces, so only the first may have the id and the name."""
    fields = _tool_call(piece) if piece.id else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index, **fields}


def logprobs_of(delta: pb.Delta) -> list[Json]:
    return [
        _scored(token.chosen) | {"top_logprobs": [_scored(top) for top in token.top]}
        for token in delta.logprobs
    ]


def _scored(token: pb.ScoredToken) -> Json:
    text = token.piece.decode(errors="replace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.piece)}


def _usage(usage: pb.Usage) -> Json:
    details = reports.prompt_details(usage)
    # GuideLLM reads the text's count under this name. Without it, it counts the media twice.
    details["prompt_tokens"] = details["text_tokens"]
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": details,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
