"""Incremental detokenizing. No partial character and no part of a stop string is sent."""

import codecs
from collections.abc import Sequence

from tandem_core.model.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_id: int) -> str:
        if self._skip_special_tokens and self._tokenizer.is_special(token_id):
            return ""
        return self._utf8.decode(self._tokenizer.piece(token_id))

    def flush(self) -> str:
        """Returns U+FFFD if the last token ended inside a character."""
        return self._utf8.decode(b"", final=True)


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self.held = ""  # The end of the text, if it could be the start of a stop string.
        self._stops = stops

    def add(self, text: str) -> str:
        """Returns the text that is safe to send."""
        if not self._stops:
            return text
        text, self.held = self.held + text, ""
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found = True
            return text[: min(starts)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self.held = text[start:]
                return text[:start]
        return text
