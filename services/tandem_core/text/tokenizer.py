"""Converts text to tokens and back.

A marker is a token that gives a prompt its structure. Every special token is a marker. So is every
added token in brackets, because checkpoints do not flag tokens such as <think> as special.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.escaping import Escaper
from tandem_core.text.vocabularies import AddedToken, Vocabulary, read_vocabulary

_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._vocabulary = read_vocabulary(checkpoint)
        self._added = _added_tokens(checkpoint, self._vocabulary)
        markers: dict[int, AddedToken] = {}
        words: dict[int, AddedToken] = {}
        for token_id, token in self._added.items():
            is_marker = token.special or _BRACKETED.fullmatch(token.content)
            group = markers if is_marker else words
            group[token_id] = token
        self._vocabulary.reserve(markers)
        self._markers = _Splitter(markers)
        self._words = _Splitter(words)
        self.markers = self._markers.ids  # Maps each marker's text to its id.
        special_ids = {token_id for token_id, token in self._added.items() if token.special}
        self.is_special = special_ids.__contains__
        self._escaper = Escaper(self.markers)
        self.size = max([*self._vocabulary.ids.values(), *self._added]) + 1
        self.piece = functools.lru_cache(maxsize=self.size)(self._piece)
        self.longest_token = max(map(len, [*self._vocabulary.ids, *self._words.ids]))

    def escape(self, text: str) -> str:
        """Hides every character that could start a marker. `encode` reads the result as text."""
        return self._escaper.escape(text)

    def encode(self, text: str) -> list[int]:
        """Markers in `text` become marker tokens, unless they are escaped."""
        pieces: list[str | int] = []
        for piece in self._markers.split(text):
            if isinstance(piece, str):
                pieces += self._words.split(self._escaper.unescape(piece))
            else:
                pieces.append(piece)
        encoded = iter(self._vocabulary.encode([p for p in pieces if isinstance(p, str)]))
        token_ids: list[int] = []
        for piece in pieces:
            token_ids += next(encoded) if isinstance(piece, str) else [piece]
        return token_ids

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool) -> str:
        utf8 = self.decode_to_bytes(token_ids, skip_special_tokens=skip_special_tokens)
        return utf8.decode(errors="replace")

    def decode_to_bytes(self, token_ids: Iterable[int], *, skip_special_tokens: bool) -> bytes:
        if skip_special_tokens:
            token_ids = itertools.filterfalse(self.is_special, token_ids)
        return b"".join(map(self.piece, token_ids))

    def _piece(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be only part of a UTF-8 character.

        A model's LM head often has more rows than the tokenizer has tokens. Those ids give b"".
        """
        added = self._added.get(token_id)
        return added.content.encode() if added else self._vocabulary.piece(token_id)


class _Splitter:
    """Finds a set of added tokens in a text."""

    def __init__(self, tokens: dict[int, AddedToken]) -> None:
        self.ids = {token.content: token_id for token_id, token in tokens.items()}
        self._tokens = tokens
        longest_first = sorted(self.ids, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # (?!) never matches.
        self._pattern = re.compile(f"({alternatives})")

    def split(self, text: str) -> Iterator[str | int]:
        """Yields the id of each token that it finds, and the texts between the tokens."""
        before, *rest = self._pattern.split(text)
        for content, after in zip(rest[::2], rest[1::2], strict=True):
            token = self._tokens[self.ids[content]]
            if token.lstrip:
                before = before.rstrip()
            if before:
                yield before
            yield self.ids[content]
            before = after.lstrip() if token.rstrip else after
        if before:
            yield before


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The tokens that the tokenizer's config names, such as bos_token and eos_token."""
    config = _config(checkpoint)
    extra = config.get("extra_special_tokens")
    return {
        name: _content(value)
        for name, value in (config | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _added_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> dict[int, AddedToken]:
    """Merges the added tokens of up to four files. In a conflict, tokenizer_config.json wins."""
    config = _config(checkpoint)
    try:
        listed = checkpoint.json("added_tokens.json")
        added = {int(token_id): AddedToken(content) for content, token_id in listed.items()}
        added |= vocabulary.added
        for token_id, token in config.get("added_tokens_decoder", {}).items():
            flags = {flag: bool(token.get(flag)) for flag in ("special", "lstrip", "rstrip")}
            added[int(token_id)] = AddedToken(token["content"], **flags)
        unnamed = config.get("additional_special_tokens") or config.get("extra_special_tokens")
        special = [*named_tokens(checkpoint).values()]
        special += map(_content, unnamed if isinstance(unnamed, list) else [])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"Cannot read the model's list of added tokens: {error!r}") from error
    ids = {token.content: token_id for token_id, token in added.items()}
    for content in special:
        token_id = ids.get(content, vocabulary.ids.get(content))
        if token_id is not None:
            added[token_id] = replace(added.get(token_id, AddedToken(content)), special=True)
    return {token_id: token for token_id, token in added.items() if token.content}


def _config(checkpoint: Checkpoint) -> Json:
    return checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token.get("content", ""))
