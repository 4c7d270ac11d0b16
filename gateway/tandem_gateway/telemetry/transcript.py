"""The text of a request and of its choices, for a trace that captures message content."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from tandem_core.api import reports
from tandem_core.model.checkpoint import Json
from tandem_core.v1 import gateway_pb2 as pb

# One limit for the prompt and one for the output. A collector refuses a batch that is too large.
_MAX_CHARACTERS = 32_000
_CALL_FIELDS = ("id", "name", "arguments")


@dataclass(slots=True)
class _Choice:
    reasoning: str = ""
    text: str = ""
    calls: list[pb.ToolCall] = field(default_factory=list)
    finish_reason: int = 0


class Transcript:
    """Follows OpenTelemetry's gen_ai conventions. For a media item, it keeps only the name."""

    def __init__(self, completion: pb.Completion) -> None:
        self._room = _MAX_CHARACTERS
        self._input: list[Json] = []
        for message in reversed(completion.messages):  # The latest turns matter most.
            if self._room > 0:
                parts = [self._part(part) for part in message.parts if self._room > 0]
                parts += [self._call(call) for call in message.tool_calls if self._room > 0]
                self._input.insert(0, {"role": self._truncated(message.role), "parts": parts})
        self._room = _MAX_CHARACTERS
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    def add(self, delta: pb.Delta) -> None:
        choice = self._choices[delta.choice]
        choice.reasoning += self._truncated(delta.reasoning_content)
        choice.text += self._truncated(delta.text)
        if self._room > 0:
            self._room -= sum(piece.ByteSize() for piece in delta.tool_calls)
            reports.add_tool_calls(choice.calls, delta.tool_calls)
        choice.finish_reason = delta.finish_reason

    def attributes(self) -> dict[str, str]:
        output = [_output(choice) for _, choice in sorted(self._choices.items())]
        return {
            "gen_ai.input.messages": json.dumps(self._input, ensure_ascii=False),
            "gen_ai.output.messages": json.dumps(output, ensure_ascii=False),
        }

    def _part(self, part: pb.Part) -> Json:
        self._room -= len('{"type": "text", "content": ""}')
        if part.HasField("media"):
            return {"type": "media", "name": self._truncated(part.media.name)}
        return {"type": "text", "content": self._truncated(part.text)}

    def _call(self, call: pb.ToolCall) -> Json:
        self._room -= len('{"type": "tool_call", "id": "", "name": "", "arguments": ""}')
        return {"type": "tool_call"} | {
            name: self._truncated(getattr(call, name)) for name in _CALL_FIELDS
        }

    def _truncated(self, text: str) -> str:
        kept = text[: max(0, self._room)]
        self._room -= len(text)
        return kept + " [...]" if 0 < len(kept) < len(text) else kept


def _output(choice: _Choice) -> Json:
    texts = {"reasoning": choice.reasoning, "text": choice.text}
    parts = [{"type": kind, "content": text} for kind, text in texts.items() if text]
    for call in choice.calls:
        parts.append({"type": "tool_call"} | {name: getattr(call, name) for name in _CALL_FIELDS})
    return {
        "role": "assistant",
        "parts": parts,
        "finish_reason": reports.FINISH_REASONS.get(choice.finish_reason, "error"),
    }
