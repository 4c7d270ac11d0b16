"""Incremental detokenizing. No partial character and no part of a stop string is sent."""

import codecs
from collections.abc import Sequence

from tandem_core.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._held = b""  # The start of a character.

    def add(self, token_ids: Sequence[int]) -> str:
        skip = self._skip_special_tokens
        utf8 = self._held + self._tokenizer.decode_to_bytes(token_ids, skip_special_tokens=skip)
        text, used = codecs.utf_8_decode(utf8, "replace")
        self._held = utf8[used:]
        return text

    def flush(self) -> str:
        """Returns U+FFFD if the last token ended inside a character."""
        held, self._held = self._held, b""
        return held.decode(errors="replace")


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
