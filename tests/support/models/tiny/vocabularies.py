"""Small trained tokenizers. Each function returns files by name, and the ids of the markers."""

import io
import json

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

# Merges such as ".\n", ": " and "10" show whether the text was split in the right places.
_CORPUS = [
    "system\nYou are a helpful assistant.\n",
    "user\nWhat is this? Describe the picture.\n\nCompare these two videos.\n",
    "assistant\nA story of a red frame from a video.\n\n",
    "Frame1: \nFrame2: \nFrame10: <0.5 seconds><10.0 seconds> 10 12",
]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def qwen2(special, ordinary=(), *, whole_file=True, **settings):
    tokenizer = _byte_level(r"\p{N}", special, ordinary)
    tokenizer.normalizer = normalizers.NFC()
    ids = {token: tokenizer.token_to_id(token) for token in (*special, *ordinary)}
    model = json.loads(tokenizer.to_str())["model"]
    files = {
        "vocab.json": model["vocab"],
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]),
        "added_tokens.json": ids,
        "tokenizer_config.json": {
            **_listed(ids, ordinary),
            "tokenizer_class": "Qwen2Tokenizer",
            "add_prefix_space": False,
            "bos_token": None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "unk_token": None,
            **settings,
        },
    }
    if whole_file:
        files["tokenizer.json"] = tokenizer.to_str()
    return files, ids


def glm(special, ordinary):
    tokenizer = _byte_level(r"\p{N}{1,3}", special, ordinary)
    ids = {token: tokenizer.token_to_id(token) for token in (*special, *ordinary)}
    settings = {
        **_listed(ids, ordinary),
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|endoftext|>",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": settings}, ids


def pieces(spellings, appended, **settings):
    """A sentencepiece model. `spellings` maps a marker to the piece whose id it takes."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        split_digits=True,
        bos_piece=settings["bos_token"],
        eos_piece=settings["eos_token"],
        user_defined_symbols=list(spellings.values()),
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    added = {token: len(model) + number for number, token in enumerate(appended)}
    ids = {
        **{
            token: model[token] for token in ("<unk>", settings["bos_token"], settings["eos_token"])
        },
        **{token: model[piece] for token, piece in spellings.items()},
        **added,
    }
    files = {
        "tokenizer.model": file.getvalue(),
        "added_tokens.json": added,
        "tokenizer_config.json": {**_listed(ids), "unk_token": "<unk>", **settings},
    }
    return files, ids


def _byte_level(digits, special, ordinary):
    tokenizer = Tokenizer(models.BPE())
    words = Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
    tokenizer.pre_tokenizer = Sequence([words, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ordinary])
    return tokenizer


def _listed(ids, ordinary=()):
    plain = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word"), False)
    return {
        "added_tokens_decoder": {
            str(number): {"content": token, **plain, "special": token not in ordinary}
            for token, number in ids.items()
        },
        "additional_special_tokens": [token for token in ids if token not in ordinary],
        "clean_up_tokenization_spaces": False,
    }
