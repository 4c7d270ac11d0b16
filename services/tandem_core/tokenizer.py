"""Text to tokens and back, with users' text kept apart from special tokens."""

import re
from collections.abc import Sequence

import tokenizers

from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import StartupError

# No valid text holds a surrogate, so they can stand in for other things while a prompt is built.
_FIRST_ESCAPE = 0xD800
MEDIA_MARK = "\udfff"

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_PRINTABLE_BYTES))
# How byte-level vocabularies spell each byte.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_OTHER_BYTES)
}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        except Exception as error:  # The library raises nothing narrower.
            raise StartupError(f"Cannot read the model's tokenizer.json: {error}") from error
        self._inner.no_truncation()
        self._inner.no_padding()
        self._inner.encode_special_tokens = True  # That is, as ordinary text.
        self._added = self._inner.get_added_tokens_decoder()
        self._special = {token.content: at for at, token in self._added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        openers = sorted({ord(token[0]) for token in self._special})
        self._escapes = {opener: _FIRST_ESCAPE + rank for rank, opener in enumerate(openers)}
        self._unescapes = {escape: opener for opener, escape in self._escapes.items()}

        vocabulary = self._inner.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))

    def escape(self, text: str) -> str:
        """Hides each character that could open a special token, even one that ends elsewhere."""
        return text.translate(self._escapes)

    def encode(self, text: str) -> list[int]:
        """Special tokens are matched in `text`, except in what `escape` returned."""
        pieces = self._any_special.split(text)
        plain = [piece.translate(self._unescapes) for piece in pieces[::2]]
        encodings = self._inner.encode_batch_fast(plain, add_special_tokens=False)
        token_ids = list(encodings[0].ids)
        for special, encoding in zip(pieces[1::2], encodings[1:], strict=True):
            token_ids += [self._special[special], *encoding.ids]
        return token_ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._inner.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def piece(self, token_id: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        spelling: str = self._inner.id_to_token(token_id) or ""
        is_byte_level = isinstance(self._inner.decoder, tokenizers.decoders.ByteLevel)
        if is_byte_level and token_id not in self._added:
            return bytes(_BYTE_OF[character] for character in spelling)
        return self.decode([token_id], skip_special_tokens=False).encode()
