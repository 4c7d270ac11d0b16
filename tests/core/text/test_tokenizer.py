"""The three tokenizer formats, and the config files that add tokens to them."""

import asyncio
import io
import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.reasoning import Reasoning
from tandem_core.text.tokenizer import Tokenizer
from tandem_decoder.sampling.grammar import Grammars

BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}


def checkpoint_with(folder, **files):
    for name, content in ({"config": {"eos_token_id": 0}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Checkpoint(folder)


def added(tokens, **flags):
    return {"added_tokens_decoder": {at: {"content": c, **flags} for at, c in tokens.items()}}


@pytest.fixture
def converted(tmp_path):
    """A tokenizer.json in sentencepiece's style, whose merges can produce the special token <a>."""
    pieces = {piece: at for at, piece in enumerate(["▁", "<", "a", ">", "<a", "<a>"], 256)}
    model = models.BPE(BYTES | pieces, [("<", "a"), ("<a", ">")], byte_fallback=True)
    stored = tokenizers.Tokenizer(model)
    stored.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    stored.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    stored.add_special_tokens(["<a>"])
    stored.add_tokens(["<old>", "word"])
    stored.save(str(tmp_path / "tokenizer.json"))
    return stored


def test_a_converted_sentencepiece_model_gives_the_ids_of_its_library(tmp_path, converted):
    tokenizer, text = Tokenizer(checkpoint_with(tmp_path)), "<a>a é<old> a word<"
    assert tokenizer.encode(text) == converted.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=False) == text


def test_escaped_text_gives_no_marker_but_can_give_an_added_word(tmp_path, converted):
    tokenizer = Tokenizer(checkpoint_with(tmp_path))
    token_ids = tokenizer.encode(tokenizer.escape("<a><old>word"))
    assert tokenizer.markers.keys() == {"<a>", "<old>"}
    assert not set(token_ids) & set(tokenizer.markers.values())
    assert token_ids[-1] == converted.token_to_id("word")
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "<a><old>word"


def test_tokenizer_config_renames_tokens_and_adds_more(tmp_path, converted):
    old = converted.token_to_id("<old>")
    config = added({old: "<new>", 300: "<far>"}, rstrip=True) | {"eos_token": "<far>"}
    tokenizer = Tokenizer(checkpoint_with(tmp_path, tokenizer_config=config))
    assert (tokenizer.encode("<new> \n<far>"), tokenizer.size) == ([old, 300], 301)
    assert old not in tokenizer.encode("<old>")
    assert tokenizer.decode([old, 299, 300, 301], skip_special_tokens=True) == "<new>"


@pytest.mark.parametrize(
    ("markers", "template", "thinks"),
    [
        (["<think>", "</think>"], "Hello", False),
        ([], "<think>", False),
        (["<think>", "</think>"], "<think>", True),
        (["<think>", "</think>", "<answer>"], "", True),
    ],
)
def test_a_model_thinks_if_it_has_the_markers_and_uses_them(
    tmp_path, converted, markers, template, thinks
):
    config = added(dict(enumerate(markers, 300))) | {"chat_template": template}
    checkpoint = checkpoint_with(tmp_path, tokenizer_config=config)
    assert (Reasoning.of(checkpoint, Tokenizer(checkpoint)) is not None) == thinks


@pytest.fixture
def trained(tmp_path):
    """A sentencepiece model that puts a space before each text."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(['a red ball rolls {"on": "the floor"}']),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        user_defined_symbols=["[SPARE]"],
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_a_sentencepiece_piece_can_be_made_a_marker(tmp_path, trained):
    piece_id = trained.piece_to_id("[SPARE]")
    config = added({piece_id: "<|end|>"}, special=True)
    tokenizer = Tokenizer(checkpoint_with(tmp_path, tokenizer_config=config))
    assert tokenizer.encode("<s>a ball 🙂<|end|>") == [1, *trained.encode("a ball 🙂"), piece_id]
    assert piece_id in trained.encode("[SPARE]")
    assert piece_id not in tokenizer.encode(tokenizer.escape("[SPARE]<|end|>"))


def test_a_schema_holds_with_a_tokenizer_that_adds_a_space(tmp_path, trained):
    checkpoint = checkpoint_with(tmp_path, config={"eos_token_id": 2})
    tokenizer, value = Tokenizer(checkpoint), {"on": "the é floor"}
    grammars = Grammars(checkpoint, tokenizer.size + 3)
    grammar = asyncio.run(grammars.compile(json.dumps({"const": value}), [], []))
    token_ids = []
    while (token_id := int(grammar.allowed().nonzero()[0][-1])) != 2:
        token_ids.append(token_id)
        grammar.advance([token_id])
    assert json.loads(tokenizer.decode(token_ids, skip_special_tokens=False)) == value


@pytest.mark.parametrize(
    ("file", "config", "complaint"),
    [
        ("other", {}, "has no tokenizer"),
        ("tokenizer.model", {}, "Cannot read the model's tokenizer.model"),
        ("vocab.json", {"tokenizer_class": "GPT2Tokenizer"}, "needs a tokenizer.json"),
        ("vocab.json", {"tokenizer_class": "Qwen2Tokenizer"}, "merges.txt is missing"),
    ],
)
def test_an_unusable_tokenizer_is_refused_at_the_start(tmp_path, file, config, complaint):
    (tmp_path / file).write_text("{}")
    with pytest.raises(StartupError, match=complaint):
        Tokenizer(checkpoint_with(tmp_path, tokenizer_config=config))
