"""Reads a vocabulary from tokenizer.json, tokenizer.model or vocab.json, behind one interface."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(0x100)) - set(_PRINTABLE_BYTES))
# A byte-level vocabulary writes each byte as one printable character, as GPT-2 does.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_OTHER_BYTES)
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


@dataclass(frozen=True, slots=True)
class AddedToken:
    """A token that is matched whole, before the text around it is tokenised."""

    content: str
    special: bool = False
    # Whether white space on that side of the token is removed.
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(Protocol):
    ids: dict[str, int]  # Maps each token's text to its id.
    added: dict[int, AddedToken]  # The added tokens that the vocabulary file declares.

    def reserve(self, token_ids: Collection[int]) -> None:
        """Makes sure that `encode` never returns these ids."""

    def encode(self, texts: list[str]) -> list[list[int]]: ...

    def piece(self, token_id: int) -> bytes:
        """Returns a token's bytes, or no bytes for an unknown id."""


def read_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    config, family = checkpoint.json("tokenizer_config.json"), checkpoint.text_family
    paths = [checkpoint.path(name) for name in family.vocabulary_files]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        raise StartupError(
            f"The model in {checkpoint.folder} has no tokenizer. It needs tokenizer.json, "
            "tokenizer.model, or vocab.json with merges.txt."
        )
    try:
        if path.name == "tokenizer.model":
            return _SentencePiece(path, config)
        if path.name == "vocab.json":
            return _Tokenizers(_build_bpe(path, config, family.word_patterns))
        return _Tokenizers(tokenizers.Tokenizer.from_file(str(path)))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise StartupError(f"Cannot read the model's {path.name}: {error}") from error


class _Tokenizers:
    def __init__(self, stored: tokenizers.Tokenizer) -> None:
        self.ids: dict[str, int] = stored.get_vocab(with_added_tokens=False)
        self.added = {
            token_id: AddedToken(token.content, token.special, token.lstrip, token.rstrip)
            for token_id, token in stored.get_added_tokens_decoder().items()
        }
        decoder = json.dumps(json.loads(stored.decoder.__getstate__()) if stored.decoder else None)
        self._is_byte_level = '"ByteLevel"' in decoder
        if not self._is_byte_level and "\\u2581" not in decoder:
            raise ValueError("its decoder is neither byte-level nor in sentencepiece's style")
        # Copy the tokenizer without its added tokens, truncation and padding.
        self._inner = tokenizers.Tokenizer(stored.model)
        self._inner.normalizer = stored.normalizer
        words = stored.pre_tokenizer
        if isinstance(words, pre_tokenizers.Metaspace) and words.prepend_scheme == "first":
            words.prepend_scheme = "never"  # A prompt starts with a marker, never with text.
        self._inner.pre_tokenizer = words
        self._replacements: dict[int, list[int]] = {}

    def reserve(self, token_ids: Collection[int]) -> None:
        # In rare vocabularies, BPE merges can produce a marker. Use its characters' ids instead.
        model = self._inner.model
        for token_id in token_ids:
            spelling = self._inner.id_to_token(token_id)
            if spelling and spelling != getattr(model, "unk_token", None):
                tokens = [token for character in spelling for token in model.tokenize(character)]
                self._replacements[token_id] = [token.id for token in tokens]

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [
            [new for old in encoding.ids for new in self._replacements.get(old, (old,))]
            for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def piece(self, token_id: int) -> bytes:
        spelling: str = self._inner.id_to_token(token_id) or ""
        if not self._is_byte_level:
            return _sentencepiece_bytes(spelling)
        try:
            return bytes(_BYTE_OF[character] for character in spelling)
        except KeyError:
            return spelling.encode()


class _SentencePiece:
    def __init__(self, path: Path, config: Json) -> None:
        from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

        self._model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        self._model.ParseFromString(path.read_bytes())
        if config.get("legacy") is False:  # Such a tokenizer adds no space after a marker.
            self._model.normalizer_spec.add_dummy_prefix = False
        self._inner = SentencePieceProcessor(model_proto=self._model.SerializeToString())
        self._spellings: list[str] = [piece.piece for piece in self._model.pieces]
        self.ids = {spelling: token_id for token_id, spelling in enumerate(self._spellings)}
        self.added = {
            token_id: AddedToken(piece.piece, special=True)
            for token_id, piece in enumerate(self._model.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN)
        }

    def reserve(self, token_ids: Collection[int]) -> None:
        # A config can give a marker the id of an ordinary piece, such as "[UNUSED_TOKEN_145]".
        # sentencepiece never matches a CONTROL piece in text.
        for token_id in token_ids:
            if token_id < len(self._spellings) and token_id not in self.added:
                self._model.pieces[token_id].type = self._model.pieces[token_id].CONTROL
        self._inner.LoadFromSerializedProto(self._model.SerializeToString())

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._inner.encode(text) for text in texts]

    def piece(self, token_id: int) -> bytes:
        if token_id >= len(self._spellings):
            return b""
        return _sentencepiece_bytes(self._spellings[token_id])


def _build_bpe(vocab: Path, config: Json, patterns: Mapping[str, str]) -> tokenizers.Tokenizer:
    kind = str(config.get("tokenizer_class"))
    pattern = next((patterns[name] for name in patterns if kind.startswith(name)), None)
    if pattern is None:
        known = " and ".join(patterns)
        raise ValueError(f"it is read only for {known}, and {kind} needs a tokenizer.json")
    if not (merges := vocab.with_name("merges.txt")).exists():
        raise ValueError("merges.txt is missing")
    built = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    built.normalizer = normalizers.NFC()
    add_prefix_space = bool(config.get("add_prefix_space"))
    into_words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    built.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    built.decoder = decoders.ByteLevel()
    return built


def _sentencepiece_bytes(spelling: str) -> bytes:
    if byte := _FALLBACK_BYTE.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
