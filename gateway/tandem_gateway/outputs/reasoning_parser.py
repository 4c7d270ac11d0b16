"""Separates a thinking model's reasoning from its answer, token by token."""

from tandem_core.text.reasoning import Phase, Reasoning
from tandem_core.text.tokenizer import Tokenizer
from tandem_gateway.outputs.detokenizer import Detokenizer


class ReasoningParser:
    def __init__(
        self, tokenizer: Tokenizer, reasoning: Reasoning, phase: Phase, *, skip_special_tokens: bool
    ) -> None:
        self.token_count = 0  # Includes the markers, such as <think>.
        self._reasoning = reasoning
        self._phase = phase
        highlights = reasoning.highlight_ids if skip_special_tokens else set()
        self._hidden = reasoning.delimiter_ids | highlights
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)
        self.has_text = False
        self._spaces = ""  # Trailing whitespace. It is sent only if more text follows.

    def add(self, token_id: int) -> tuple[str, bool]:
        """Returns the new reasoning text, and whether the token is part of the answer."""
        was_thinking = self._phase is Phase.THINKING
        self._phase = self._reasoning.phase_after(self._phase, token_id)
        is_thinking = self._phase is Phase.THINKING
        if was_thinking or is_thinking:
            self.token_count += 1
        if was_thinking and not is_thinking:
            return self.flush(), False
        if token_id in self._hidden:
            return "", False
        if is_thinking:
            return self._trimmed(self._detokenizer.add([token_id])), False
        return "", self._phase is Phase.ANSWERING

    def add_stop_token(self) -> None:
        if self._phase is Phase.THINKING:
            self.token_count += 1

    def flush(self) -> str:
        return self._trimmed(self._detokenizer.flush())

    def _trimmed(self, text: str) -> str:
        text = self._spaces + text if self.has_text else text.lstrip()
        sendable = text.rstrip()
        self._spaces = text[len(sendable) :]
        if sendable:
            self.has_text = True
        return sendable
