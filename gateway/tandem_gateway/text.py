"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from tandem_core.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # A token's text can depend on the one before, so the last ones sent are decoded again.
        self._context: list[int] = []
        self._pending: list[int] = []

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self.pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def pending_text(self) -> str:
        """What `add` has held back."""
        sent = self._decode(self._context)
        return self._decode(self._context + self._pending)[len(sent) :]

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=self._skip_special_tokens)


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self.held = ""  # The end of the text, where it could be the start of a stop string.
        self._stops = stops

    def let_through(self, text: str) -> str:
        text, self.held = self.held + text, ""
        if starts := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        for at in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self.held = text[:at], text[at:]
                break
        return text
