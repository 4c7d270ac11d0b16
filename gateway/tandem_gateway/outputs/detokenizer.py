"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from tandem_core.model.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if self._skip_special_tokens and self._tokenizer.is_special(token_id):
            return ""
        return self._characters.decode(self._tokenizer.piece(token_id))

    def flush(self) -> str:
        """What `add` has held back: the start of a character that was never finished."""
        return self._characters.decode(b"", final=True)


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
