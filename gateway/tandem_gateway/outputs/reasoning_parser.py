"""Takes a thinking model's reasoning out of its tokens as they come."""

from tandem_core.model.reasoning import Phase, Reasoning
from tandem_core.model.tokenizer import Tokenizer
from tandem_gateway.outputs.detokenizer import Detokenizer


class ReasoningParser:
    def __init__(
        self, tokenizer: Tokenizer, reasoning: Reasoning, phase: Phase, *, skip_special_tokens: bool
    ) -> None:
        self.token_count = 0  # With the markers around them.
        self._reasoning = reasoning
        self._phase = phase
        self._hidden = reasoning.frames | (reasoning.highlights if skip_special_tokens else set())
        self._text = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)
        self._has_text = False
        self._spaces = ""  # Held back, since those at the end are not sent.

    def add(self, token_id: int) -> tuple[str, bool]:
        """The reasoning that the token adds, and whether it belongs to the answer instead."""
        was_thinking = self._phase is Phase.THINKING
        self._phase = self._reasoning.phase_after(self._phase, token_id)
        is_thinking = self._phase is Phase.THINKING
        self.token_count += was_thinking or is_thinking
        if was_thinking and not is_thinking:
            return self.flush(), False
        if token_id in self._hidden:
            return "", False
        if is_thinking:
            return self._trimmed(self._text.add(token_id)), False
        return "", self._phase is Phase.ANSWERING

    def add_stop_token(self) -> None:
        self.token_count += self._phase is Phase.THINKING

    def flush(self) -> str:
        return self._trimmed(self._text.flush())

    def _trimmed(self, text: str) -> str:
        text = self._spaces + text if self._has_text else text.lstrip()
        sendable = text.rstrip()
        self._spaces = text[len(sendable) :]
        self._has_text |= bool(sendable)
        return sendable
