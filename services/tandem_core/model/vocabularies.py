"""The three forms in which a checkpoint stores its vocabulary, behind one interface."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.model.families import has_conversation_format

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_PRINTABLE_BYTES))
# How byte-level vocabularies spell each byte.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_OTHER_BYTES)
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
# Where Qwen2 cuts text into words. vocab.json and merges.txt do not say.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True, slots=True)
class AddedToken:
    """A token that is matched whole, before the text around it is tokenised."""

    content: str
    special: bool = False
    # Whether it swallows the white space on that side.
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(Protocol):
    ids: dict[str, int]  # By spelling.
    added: dict[int, AddedToken]  # Those that the file itself declares.

    def reserve(self, token_ids: Collection[int]) -> None:
        """Keeps `encode` from ever giving these."""

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def piece(self, token_id: int) -> bytes:
        """Empty for an id that it does not have."""


def read_vocabulary(checkpoint: Checkpoint, config: Json) -> Vocabulary:
    """`config` is tokenizer_config.json."""
    names = ["tokenizer.json", "tokenizer.model", "vocab.json"]
    if has_conversation_format(checkpoint):
        # These models were trained with sentencepiece itself, and a converted copy can differ.
        names.insert(0, "tokenizer.model")
    path = next((path for name in names if (path := checkpoint.folder / name).exists()), None)
    if path is None:
        raise StartupError(
            f"The model in {checkpoint.folder} has no tokenizer. It needs tokenizer.json, "
            "tokenizer.model, or vocab.json with merges.txt."
        )
    try:
        if path.name == "tokenizer.model":
            return _SentencePiece(path, config)
        if path.name == "vocab.json":
            return _Tokenizers(_qwen2(path, config))
        return _Tokenizers(tokenizers.Tokenizer.from_file(str(path)))
    except Exception as error:  # The libraries raise nothing narrower.
        raise StartupError(f"Cannot read the model's {path.name}: {error}") from error


class _Tokenizers:
    def __init__(self, stored: tokenizers.Tokenizer) -> None:
        self.ids: dict[str, int] = stored.get_vocab(with_added_tokens=False)
        self.added = {
            at: AddedToken(token.content, token.special, token.lstrip, token.rstrip)
            for at, token in stored.get_added_tokens_decoder().items()
        }
        decoder = json.dumps(json.loads(stored.decoder.__getstate__()) if stored.decoder else None)
        self._is_byte_level = '"ByteLevel"' in decoder
        if not self._is_byte_level and "\\u2581" not in decoder:
            raise ValueError("its decoder is neither byte-level nor in sentencepiece's style")
        # Without the added tokens, truncation and padding.
        self._inner = tokenizers.Tokenizer(stored.model)
        self._inner.normalizer = stored.normalizer
        words = stored.pre_tokenizer
        if isinstance(words, pre_tokenizers.Metaspace) and words.prepend_scheme == "first":
            words.prepend_scheme = "never"  # What comes first in a prompt is a marker.
        self._inner.pre_tokenizer = words
        self._respellings: dict[int, list[int]] = {}

    def reserve(self, token_ids: Collection[int]) -> None:
        # Merges seldom lead to one. If they do, it is spelled out character by character.
        model = self._inner.model
        for at in token_ids:
            spelling = self._inner.id_to_token(at)
            if spelling and spelling != getattr(model, "unk_token", None):
                self._respellings[at] = [token.id for c in spelling for token in model.tokenize(c)]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [
            [part for at in encoding.ids for part in self._respellings.get(at, (at,))]
            for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def piece(self, token_id: int) -> bytes:
        spelling: str = self._inner.id_to_token(token_id) or ""
        if not self._is_byte_level:
            return _unspelled(spelling)
        try:
            return bytes(_BYTE_OF[character] for character in spelling)
        except KeyError:
            return spelling.encode()


class _SentencePiece:
    def __init__(self, path: Path, config: Json) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        self._model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        self._model.ParseFromString(path.read_bytes())
        if config.get("legacy") is False:  # No space is put after a marker.
            self._model.normalizer_spec.add_dummy_prefix = False
        self._inner = SentencePieceProcessor(model_proto=self._model.SerializeToString())
        self._spellings: list[str] = [piece.piece for piece in self._model.pieces]
        self.ids = {spelling: at for at, spelling in enumerate(self._spellings)}
        self.added = {
            at: AddedToken(piece.piece, special=True)
            for at, piece in enumerate(self._model.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN)
        }

    def reserve(self, token_ids: Collection[int]) -> None:
        # Otherwise the text "[UNUSED_TOKEN_145]" would be InternLM2's end of turn.
        for at in token_ids:
            if at < len(self._spellings) and at not in self.added:
                self._model.pieces[at].type = self._model.pieces[at].CONTROL
        self._inner.LoadFromSerializedProto(self._model.SerializeToString())

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._inner.encode(text) for text in texts]

    def piece(self, token_id: int) -> bytes:
        return _unspelled(self._spellings[token_id]) if token_id < len(self._spellings) else b""


def _qwen2(vocab: Path, config: Json) -> tokenizers.Tokenizer:
    if not str(kind := config.get("tokenizer_class")).startswith("Qwen2Tokenizer"):
        raise ValueError(f"it is read only for Qwen2Tokenizer, and {kind} needs a tokenizer.json")
    if not (merges := vocab.with_name("merges.txt")).exists():
        raise ValueError("merges.txt is missing")
    built = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    built.normalizer = normalizers.NFC()
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(
                add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False
            ),
        ]
    )
    built.decoder = decoders.ByteLevel()
    return built


def _unspelled(spelling: str) -> bytes:
    if byte := _FALLBACK_BYTE.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
