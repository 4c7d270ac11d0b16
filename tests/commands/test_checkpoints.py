"""A model folder that cannot be served is refused with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem_compute.weights import Weights
from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import StartupError
from tandem_decoder.model.families import architecture_of
from tandem_encoder.families.registry import family_of


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("tier_entry", [family_of, architecture_of])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda config: config.update(model_type="llava"), "llava are not supported.*smolvlm"),
        (lambda config: config["text_config"].pop("hidden_size"), "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_served(copy, tier_entry, edit, words):
    edit_config(copy, edit)
    with pytest.raises(StartupError, match=words):
        tier_entry(Checkpoint(copy))


def test_a_missing_folder_a_missing_config_and_a_cut_download(copy, tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        Checkpoint.find(str(tmp_path / "nothing"))
    with pytest.raises(StartupError, match=r"config\.json"):
        Checkpoint.find(str(tmp_path))
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(StartupError, match="cut short"):
        Checkpoint(copy).fingerprint("float32")


def test_a_tensor_that_is_missing_or_misshapen(tiny):
    weights = Weights(Checkpoint(tiny), "float32")
    with pytest.raises(StartupError, match="no tensor named head"):
        weights.read("head", 1)
    with pytest.raises(StartupError, match=r"is \[64\], but its config implies \[65\]"):
        weights.read("model.text_model.norm.weight", 65)


def test_the_fingerprint_tells_precisions_apart_but_not_shardings(tiny, copy):
    tensors = load_file(copy / "model.safetensors")
    shard_of = {name: f"{rank % 2}.safetensors" for rank, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, copy / shard)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (copy / "model.safetensors").unlink()

    whole, sharded = Checkpoint(tiny), Checkpoint(copy)
    assert sharded.fingerprint("float32") == whole.fingerprint("float32")
    assert sharded.fingerprint("bfloat16") != whole.fingerprint("float32")
    head = tensors["lm_head.weight"]
    assert torch.equal(Weights(sharded, "float32").read("lm_head.weight", *head.shape), head)
