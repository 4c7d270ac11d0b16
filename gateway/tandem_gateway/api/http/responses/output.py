"""Builds a response from the messages of tandem.v1, and the events that stream it."""

import json
import secrets
import time
from dataclasses import dataclass, field

from tandem_core.api import reports
from tandem_core.errors import TandemError
from tandem_core.model.checkpoint import Json
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH
from tandem_gateway.api.http.chat_completions.responses import logprobs_of
from tandem_gateway.api.http.errors import error_body
from tandem_gateway.api.http.responses.schema import ResponsesBody

# ASCII, because some clients split lines at characters like U+2028.
_encode = json.JSONEncoder(separators=(",", ":")).encode
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "metadata"}
# For each type of item, the prefix of its id and the stem of its events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


@dataclass(slots=True)
class _Item:
    type: str
    id: str
    call: Json  # A function's name and call_id.
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)  # Of its text or its arguments.
    # As JSON. Objects would need more memory, and encoding them all would block the event loop.
    logprobs: list[str] = field(default_factory=list)

    def part(self) -> Json:
        part: Json = {"type": _KINDS[self.type][1], "text": "".join(self.pieces)}
        if self.type == "message":  # `Output._json` puts the logprobs in place of this mark.
            part["annotations"], part["logprobs"] = [], [f"{self.id}!"] if self.logprobs else []
        return part

    def whole(self) -> Json:
        item: Json = {"type": self.type, "id": self.id, "status": self.status}
        if self.type == "function_call":
            return item | self.call | {"arguments": "".join(self.pieces)}
        extra: Json = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return item | extra | {"content": [self.part()] if self.pieces else []}


class Output:
    def __init__(self, body: ResponsesBody, started: pb.Started) -> None:
        self.size = 0  # The characters that it holds.
        self._is_streamed = body.stream
        self._events: list[str] = []
        self._sequence_number = 0
        self._items: list[_Item] = []
        self._logprobs: list[Json] = []  # Of tokens that have given no text yet.
        self._response: Json = {
            "id": f"resp_{started.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": started.model,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_settings(body),
            "system_fingerprint": started.fingerprint,
            "media": list(map(reports.media, started.media)),
        }
        self._emit_response("created")
        self._emit_response("in_progress")

    def add(self, delta: pb.Delta) -> None:
        if delta.logprobs:
            self._logprobs += logprobs_of(delta)
        if delta.reasoning_content:
            self._write("reasoning", delta.reasoning_content)
        is_in_message = self._items and self._items[-1].type == "message"
        if delta.text or (self._logprobs and is_in_message):
            self._write("message", delta.text)
        for call in delta.tool_calls:
            if call.id:
                self._open("function_call", call_id=call.id, name=call.name)
            if call.arguments:
                self._write("function_call", call.arguments)
        if delta.warnings:
            self._response["warnings"] = list(delta.warnings)

    def finish(self, finished: pb.Finished) -> None:
        status = "incomplete" if finished.finish_reason == FINISH_REASON_LENGTH else "completed"
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
            if all(item.type == "reasoning" for item in self._items):
                self._write("message", "")
        self._close(status)
        totals = {"usage": _usage(finished.usage), "timings": reports.timings(finished.timings)}
        self._response |= totals | {"status": status}
        self._emit_response(status)

    def last_events(self, error: TandemError) -> bytes:
        """Ends a stream that failed. The openai package raises at an event that has `error`."""
        body = error_body(error)
        details = {name: body["error"][name] for name in ("code", "message", "param")}
        self._emit("error", **details, **body)
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        # OpenAI's clients know only a few codes here.
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.http_status)
        failure = {"code": code or "server_error", "message": details["message"]}
        self._response |= {"status": "failed", "error": failure}
        self._emit_response("failed")
        return self.take_events()

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return "".join(events).encode()

    def whole(self) -> bytes:
        return self._json(self._snapshot()).encode()

    def _snapshot(self) -> Json:
        return self._response | {"output": [item.whole() for item in self._items]}

    def _open(self, type: str, **call: str) -> None:
        self._close("completed")
        item = _Item(type, f"{_KINDS[type][0]}_{secrets.token_hex(16)}", call)
        self._items.append(item)
        self._emit("response.output_item.added", output_index=self._index, item=item.whole())
        if type != "function_call":
            self._emit_for_item("content_part.added", part=item.part())

    def _write(self, type: str, text: str) -> None:
        if not self._items or self._items[-1].type != type:
            self._open(type)
        item, fields = self._items[-1], {}
        item.pieces.append(text)
        self.size += len(text)
        if type == "message":
            fields["logprobs"], self._logprobs = self._logprobs, []
            if fields["logprobs"]:
                item.logprobs.append(_encode(fields["logprobs"])[1:-1])
                self.size += len(item.logprobs[-1])
        self._emit_for_item(f"{_KINDS[type][1]}.delta", delta=text, **fields)

    def _close(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item.status, done = status, f"{_KINDS[item.type][1]}.done"
        if item.type == "function_call":
            self._emit_for_item(done, name=item.call["name"], arguments="".join(item.pieces))
        else:
            part = item.part()
            self._emit_for_item(done, **{n: part[n] for n in ("text", "logprobs") if n in part})
            self._emit_for_item("content_part.done", part=part)
        self._emit("response.output_item.done", output_index=self._index, item=item.whole())

    @property
    def _index(self) -> int:
        return len(self._items) - 1

    def _emit_response(self, status: str) -> None:
        self._emit(f"response.{status}", response=self._snapshot())

    def _emit_for_item(self, name: str, /, **fields: object) -> None:
        item = self._items[-1]
        if item.type != "function_call":
            fields["content_index"] = 0
        self._emit(f"response.{name}", item_id=item.id, output_index=self._index, **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        if self._is_streamed:
            event = {"type": name, "sequence_number": self._sequence_number, **fields}
            data = _encode(event) if "delta" in fields else self._json(event)
            self._events.append(f"event: {name}\ndata: {data}\n\n")
            self._sequence_number += 1

    def _json(self, value: Json) -> str:
        text = _encode(value)
        for item in self._items:
            if item.logprobs:
                text = text.replace(f'"{item.id}!"', ",".join(item.logprobs))
        return text


def _settings(body: ResponsesBody) -> Json:
    """The fields of the request that OpenAI's response repeats."""
    choice = body.tool_choice
    return {
        **{name: getattr(body, name) for name in sorted(_ECHOED)},
        "tools": [tool.model_dump() for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "reasoning": body.reasoning.model_dump() | {"summary": None},
        "previous_response_id": None,
        "truncation": "disabled",
        "background": False,
        "store": False,
    }


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "input_tokens_details": {
            **reports.prompt_details(usage),
            "cache_write_tokens": 0,  # OpenAI bills these. Tandem does not count them.
        },
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
