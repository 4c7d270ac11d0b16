"""Writes a checkpoint whose weights are a hole in a sparse file, so they take no disk space."""

import json
from pathlib import Path

from benchmarks.gpu_report.models import checkpoints
from benchmarks.gpu_report.models.shapes import Shape
from benchmarks.host.words import FIRST_WORD_ID, words
from tests.support.models import tiny

_SPACE = "Ġ"  # As byte-level BPE spells it.


def write(shape: Shape, folder: Path) -> None:
    files = checkpoints.files_of(shape)
    del files["vocab.json"], files["merges.txt"]
    files["tokenizer.json"] = _with_words(files["tokenizer.json"], shape.text["vocab_size"])
    tiny.write_files(folder, files)

    entries, size = {}, 0
    for name, tensor in checkpoints.layout(shape).items():
        offsets = [size, size := size + tensor.nbytes]
        entries[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def _with_words(small_tokenizer: str, vocabulary: int) -> str:
    """Fills the vocabulary with words, so that every sampled token has text."""
    tokenizer, all_words = json.loads(small_tokenizer), words(vocabulary)
    model = tokenizer["model"]
    ids = model["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids |= {_SPACE + word: number for number, word in enumerate(all_words, FIRST_WORD_ID)}
    ids |= {f"<unused{n}>": n for n in set(range(FIRST_WORD_ID)) - set(ids.values())}
    merges = [(_SPACE + word[:-1], word[-1]) for word in all_words]
    model["vocab"] = ids
    model["merges"] = list(dict.fromkeys([*merges, *map(tuple, model["merges"])]))
    return json.dumps(tokenizer)
