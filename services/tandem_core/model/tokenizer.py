"""Text to tokens and back, with users' text kept apart from markers.

A marker is a token that gives a prompt its structure: any special token, and any added token in
brackets, since checkpoints do not call the likes of <think> special.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.vocabularies import AddedToken, Vocabulary, read_vocabulary

# No valid text holds a surrogate, so they can stand in for other things while a prompt is built.
_FIRST_ESCAPE = 0xD800
MEDIA_MARK = "\udfff"
# How every tokenizer's `escape` hides the brackets that open markers.
BRACKET_ESCAPES = {ord("<"): _FIRST_ESCAPE, ord("["): _FIRST_ESCAPE + 1}

_BRACKETED = re.compile(r"<.+>|\[.+\]")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._vocabulary = read_vocabulary(checkpoint, checkpoint.json("tokenizer_config.json"))
        self._added = _added_tokens(checkpoint, self._vocabulary)
        markers = {
            at: token
            for at, token in self._added.items()
            if token.special or _BRACKETED.fullmatch(token.content)
        }
        self._vocabulary.reserve(markers)
        self._markers = _Splitter(markers)
        self._words = _Splitter({at: t for at, t in self._added.items() if at not in markers})
        self.markers = self._markers.ids  # By spelling.

        self._escapes = dict(BRACKET_ESCAPES)
        for opener in sorted({ord(marker[0]) for marker in self.markers}):
            self._escapes.setdefault(opener, _FIRST_ESCAPE + len(self._escapes))
        self._unescapes = {escape: opener for opener, escape in self._escapes.items()}

        self.size = max([*self._vocabulary.ids.values(), *self._added]) + 1
        self.longest_token = max(map(len, [*self._vocabulary.ids, *self._words.ids]))

    def escape(self, text: str) -> str:
        """Hides each character that could open a marker, even one that ends elsewhere."""
        return text.translate(self._escapes)

    def encode(self, text: str) -> list[int]:
        """Markers are matched in `text`, except in what `escape` returned."""
        pieces: list[str | int] = []
        for piece in self._markers.split(text):
            if isinstance(piece, str):
                pieces += self._words.split(piece.translate(self._unescapes))
            else:
                pieces.append(piece)
        encoded = iter(self._vocabulary.encode([p for p in pieces if isinstance(p, str)]))
        return [at for p in pieces for at in (next(encoded) if isinstance(p, str) else [p])]

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool) -> str:
        shown = (at for at in token_ids if not (skip_special_tokens and self.is_special(at)))
        return b"".join(map(self.piece, shown)).decode(errors="replace")

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def piece(self, token_id: int) -> bytes:
        """A token's own bytes, which may be part of a character.

        A model's head often has more rows than its tokenizer has tokens. Those have no bytes.
        """
        added = self._added.get(token_id)
        return added.content.encode() if added else self._vocabulary.piece(token_id)


class _Splitter:
    def __init__(self, tokens: dict[int, AddedToken]) -> None:
        self.ids = {token.content: at for at, token in tokens.items()}
        self._tokens = tokens
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> Iterator[str | int]:
        """Its own tokens' ids, and the texts between them."""
        before, *rest = self._pattern.split(text)
        for content, after in zip(rest[::2], rest[1::2], strict=True):
            token = self._tokens[self.ids[content]]
            if before := before.rstrip() if token.lstrip else before:
                yield before
            yield self.ids[content]
            before = after.lstrip() if token.rstrip else after
        if before:
            yield before


def named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """bos_token, eos_token and the like."""
    config = _config(checkpoint)
    extra = config.get("extra_special_tokens")
    return {
        name: _content(value)
        for name, value in (config | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def _added_tokens(checkpoint: Checkpoint, vocabulary: Vocabulary) -> dict[int, AddedToken]:
    """Up to four files list them. Where they differ, tokenizer_config.json is right."""
    config = _config(checkpoint)
    try:
        listed = checkpoint.json("added_tokens.json")
        added = {int(at): AddedToken(content) for content, at in listed.items()} | vocabulary.added
        for at, token in config.get("added_tokens_decoder", {}).items():
            flags = {flag: bool(token.get(flag)) for flag in ("special", "lstrip", "rstrip")}
            added[int(at)] = AddedToken(token["content"], **flags)
        unnamed = config.get("additional_special_tokens") or config.get("extra_special_tokens")
        special = [*named_tokens(checkpoint).values()]
        special += map(_content, unnamed if isinstance(unnamed, list) else [])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"Cannot read the model's list of added tokens: {error!r}") from error
    ids = {token.content: at for at, token in added.items()}
    for content in special:
        if (at := ids.get(content, vocabulary.ids.get(content))) is not None:
            added[at] = replace(added.get(at, AddedToken(content)), special=True)
    return {at: token for at, token in added.items() if token.content}


def _config(checkpoint: Checkpoint) -> Json:
    return checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token.get("content", ""))
