"""Parses the server-sent events of a chat completion, from any OpenAI-compatible server."""

import json
import math
from typing import Any

from tandem.bench.targets.reply import ChunkArrival, Failure, Reply

_MAX_LINE_BYTES = 64 << 20
_OTHER_TOKEN_FIELDS = ("reasoning_content", "reasoning", "refusal", "tool_calls")
_FAILED_FINISH_REASONS = ("error", "abort")


class StreamParser:
    def __init__(self, sent_at: float) -> None:
        self.is_done = False
        self._reply = Reply(sent_at)
        self._partial_line = b""
        self._has_chunks = False

    def add(self, received: bytes, at: float) -> None:
        # httpx's `aiter_lines` would also split at U+2028, which a JSON string may contain.
        data = (self._partial_line + received).replace(b"\r", b"\n")
        *lines, self._partial_line = data.split(b"\n")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            raise Failure("bad stream", f"A line is over {_MAX_LINE_BYTES} bytes long.")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"error":  # Some versions of llama.cpp report errors this way.
                raise Failure("error in stream", value.strip().decode(errors="replace"))
            if name == b"data" and value.strip() and not self.is_done:
                self._add_event(value.strip(), at)

    def reply(self) -> Reply:
        """A complete stream has a finish reason or [DONE]. Some servers send only one of them."""
        reply = self._reply
        if reply.finish_reason or (self.is_done and reply.arrivals):
            return reply
        if not (self._has_chunks or self.is_done):
            raise Failure("bad stream", "The response has no events. The server must stream.")
        raise Failure(
            "ended early",
            f"The stream ended with no finish reason, after {len(reply.arrivals)} chunks.",
        )

    def _add_event(self, data: bytes, at: float) -> None:
        if data == b"[DONE]":
            self.is_done = True
            return
        self._has_chunks = True
        try:
            self._add_chunk(json.loads(data), at)
        except (ValueError, TypeError, AttributeError, RecursionError):
            shown = data.decode(errors="replace")
            raise Failure("bad stream", f"This is not a chat completion chunk: {shown}") from None

    def _add_chunk(self, chunk: Any, at: float) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise failure_from_body(chunk, "error in stream")
        for choice in chunk.get("choices") or ():
            self._add_choice(choice, at)
        reply = self._reply
        if usage := chunk.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            reply.prompt_tokens = _count(usage.get("prompt_tokens"))
            reply.cached_tokens = _count(details.get("cached_tokens"))
            # Some servers fill usage with zeros instead of leaving it out.
            reply.completion_tokens = _count(usage.get("completion_tokens")) or None
        if isinstance(timings := chunk.get("timings"), dict):
            reply.timings = {name: value for name, value in timings.items() if _is_number(value)}

    def _add_choice(self, choice: Any, at: float) -> None:
        reply, delta = self._reply, choice.get("delta") or {}
        text, token_ids = delta.get("content") or "", choice.get("token_ids") or ()
        # Servers may send the role, or an empty chunk, before the first token. Those do not count.
        if text or token_ids or any(map(delta.get, _OTHER_TOKEN_FIELDS)):
            reply.arrivals.append(ChunkArrival(at, len(token_ids) or None))
            reply.text += text
            reply.ended_at = at
        if reason := choice.get("finish_reason"):
            if reason in _FAILED_FINISH_REASONS:
                raise Failure("error in stream", f"The finish reason is {reason!r}.")
            reply.finish_reason, reply.ended_at = str(reason), at


def failure_from_body(body: Any, cause: str) -> Failure:
    """Reads an error body in OpenAI's format or a similar one, and adds its code to the cause."""
    error = (body.get("error") or body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        return Failure(cause, str(error))
    code = error.get("code")
    is_name = isinstance(code, str) and code.isidentifier() and len(code) < 64
    return Failure(f"{cause} {code}" if is_name else cause, str(error.get("message") or error))


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None
