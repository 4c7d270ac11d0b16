"""A request's text and its answers, for a trace that was asked to hold them."""

import json
from collections import defaultdict

from tandem_core.api import reports
from tandem_core.model.checkpoint import Json
from tandem_core.v1 import gateway_pb2 as pb

# For the prompt, and again for the answers. A collector refuses a whole batch that is too large.
_MOST_CHARACTERS = 32_000


class Transcript:
    """In the form of OpenTelemetry's gen_ai conventions. Of media, it keeps only the name."""

    def __init__(self, completion: pb.Completion) -> None:
        self._room = _MOST_CHARACTERS
        self._input: list[Json] = []
        for message in reversed(completion.messages):  # The latest turns matter most.
            if self._room > 0:
                parts = [self._part(part) for part in message.parts if self._room > 0]
                self._input.insert(0, {"role": self._fitted(message.role), "parts": parts})
        self._room = _MOST_CHARACTERS
        self._answers: defaultdict[int, pb.Delta] = defaultdict(pb.Delta)

    def add(self, delta: pb.Delta) -> None:
        answer = self._answers[delta.choice]
        answer.reasoning_content += self._fitted(delta.reasoning_content)
        answer.text += self._fitted(delta.text)
        answer.finish_reason = delta.finish_reason

    def attributes(self) -> dict[str, str]:
        output = [_output(answer) for _, answer in sorted(self._answers.items())]
        return {
            "gen_ai.input.messages": json.dumps(self._input, ensure_ascii=False),
            "gen_ai.output.messages": json.dumps(output, ensure_ascii=False),
        }

    def _part(self, part: pb.Part) -> Json:
        self._room -= len('{"type": "text", "content": ""}')
        if part.HasField("media"):
            return {"type": "media", "name": self._fitted(part.media.name)}
        return {"type": "text", "content": self._fitted(part.text)}

    def _fitted(self, text: str) -> str:
        kept = text[: max(0, self._room)]
        self._room -= len(text)
        return kept + " [...]" if 0 < len(kept) < len(text) else kept


def _output(answer: pb.Delta) -> Json:
    texts = {"reasoning": answer.reasoning_content, "text": answer.text}
    return {
        "role": "assistant",
        "parts": [{"type": kind, "content": text} for kind, text in texts.items() if text],
        "finish_reason": reports.FINISH_REASONS.get(answer.finish_reason, "error"),
    }
