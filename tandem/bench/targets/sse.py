"""Reads a streamed chat completion, from a server that may be anyone's."""

import json
import math
from typing import Any

from tandem.bench.targets.reply import ChunkArrival, Failure, Reply

_LONGEST_LINE = 64 << 20
_NOT_TEXT = ("reasoning_content", "reasoning", "refusal", "tool_calls")
_BAD_ENDINGS = ("error", "abort")


class StreamParser:
    def __init__(self, sent_at: float) -> None:
        self.is_done = False
        self._reply = Reply(sent_at)
        self._unread = b""
        self._has_chunks = False

    def add(self, received: bytes, at: float) -> None:
        # Split as bytes: text would also be split at U+2028 and its like, which JSON may hold.
        *lines, self._unread = (self._unread + received).replace(b"\r", b"\n").split(b"\n")
        if len(self._unread) > _LONGEST_LINE:
            raise Failure("bad stream", f"A line is over {_LONGEST_LINE} bytes long.")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"error":  # Some versions of llama.cpp's server.
                raise Failure("error in stream", value.strip().decode(errors="replace"))
            if name == b"data" and value.strip() and not self.is_done:
                self._read(value.strip(), at)

    def reply(self) -> Reply:
        """Servers leave out either the finish reason or [DONE], but not both."""
        reply = self._reply
        if reply.finish_reason or (self.is_done and reply.arrivals):
            return reply
        if not (self._has_chunks or self.is_done):
            raise Failure("bad stream", "The response has no events. The server must stream.")
        raise Failure(
            "ended early",
            f"The stream ended with no finish reason, after {len(reply.arrivals)} chunks.",
        )

    def _read(self, data: bytes, at: float) -> None:
        if data == b"[DONE]":
            self.is_done = True
            return
        self._has_chunks = True
        try:
            self._take(json.loads(data), at)
        except (ValueError, TypeError, AttributeError, RecursionError):
            shown = data.decode(errors="replace")
            raise Failure("bad stream", f"This is no chat completion chunk: {shown}") from None

    def _take(self, chunk: Any, at: float) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise failure_in(chunk, "error in stream")
        for choice in chunk.get("choices") or ():
            self._take_choice(choice, at)
        reply = self._reply
        if usage := chunk.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            reply.prompt_tokens = _count(usage.get("prompt_tokens"))
            reply.cached_tokens = _count(details.get("cached_tokens"))
            # Some servers fill usage with zeros in place of leaving it out.
            reply.completion_tokens = _count(usage.get("completion_tokens")) or None
        if isinstance(timings := chunk.get("timings"), dict):
            reply.timings = {name: value for name, value in timings.items() if _is_number(value)}

    def _take_choice(self, choice: Any, at: float) -> None:
        reply, delta = self._reply, choice.get("delta") or {}
        text, token_ids = delta.get("content") or "", choice.get("token_ids") or ()
        # A chunk with only a role, or an empty one, may be sent before any work is done.
        if text or token_ids or any(map(delta.get, _NOT_TEXT)):
            reply.arrivals.append(ChunkArrival(at, len(token_ids) or None))
            reply.text += text
            reply.ended_at = at
        if reason := choice.get("finish_reason"):
            if reason in _BAD_ENDINGS:
                raise Failure("error in stream", f"The finish reason is {reason!r}.")
            reply.finish_reason, reply.ended_at = str(reason), at


def failure_in(body: Any, cause: str) -> Failure:
    """From an error in OpenAI's shape, or near it. Its code is added to the cause."""
    error = body.get("error") or body if isinstance(body, dict) else body
    if not isinstance(error, dict):
        return Failure(cause, str(error))
    code = error.get("code")
    is_name = isinstance(code, str) and code.isidentifier() and len(code) < 64
    return Failure(f"{cause} {code}" if is_name else cause, str(error.get("message") or error))


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None
