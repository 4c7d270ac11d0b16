"""Every checkpoint format loads. A bad checkpoint is refused before loading, with the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem_compute.loading.dry_run import dry_run_load
from tandem_compute.loading.weights import Weights
from tandem_compute.ranks import Ranks
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.families import architecture_of
from tandem_decoder.worker.loading import memory_needs_of
from tandem_encoder.families.registry import family_of


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def weights_in(folder, dtype="float32"):
    return Weights(Checkpoint(folder), dtype)


def start_encoder(folder):
    weights = weights_in(folder)
    return dry_run_load("encoder", weights, family_of(weights.checkpoint).load_tower)


def start_decoder(folder):
    weights = weights_in(folder)
    return memory_needs_of(architecture_of(weights), weights, Ranks(), None, "auto")


def quantised(**settings):
    return lambda config: config.update(quantization_config={"quant_method": "awq"} | settings)


@pytest.mark.parametrize("start", [start_encoder, start_decoder])
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda config: config.update(model_type="llava"), "llava are not supported.*smolvlm"),
        (quantised(quant_method="bitsandbytes"), "quant_method bitsandbytes, which is not"),
        (quantised(bits=8), "bits 8, and only 4"),
        (quantised(version="gemv"), "version gemv, and only gemm"),
        (quantised(group_size=-1), "group_size -1, and only 128 or 64 or 32"),
        (lambda config: quantised(zero_point=False)(config["text_config"]), "zero_point False"),
        (lambda config: config["text_config"].pop("hidden_size"), "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_served(copy, start, edit, words):
    edit_config(copy, edit)
    with pytest.raises(StartupError, match=words):
        start(copy)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "scaling is yarn"),
        ({"use_sliding_window": True}, "use_sliding_window is True"),
        ({"hidden_act": "relu"}, "hidden_act is relu"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"num_hidden_layers": 3}, r"layers.2.self_attn.q_proj.weight is missing.*5 more"),
        ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight has no place"),
        ({"intermediate_size": 99}, r"is \[100, 64\], but its config implies \[99, 64\]"),
    ],
)
def test_a_language_model_that_cannot_be_served(copy, settings, words):
    edit_config(copy, lambda config: config["text_config"].update(settings))
    with pytest.raises(StartupError, match=words):
        start_decoder(copy)


@pytest.mark.parametrize(
    ("name", "owner", "other"),
    [
        ("model.text_model.norm.weight", start_decoder, start_encoder),
        ("model.vision_model.post_layernorm.weight", start_encoder, start_decoder),
    ],
)
def test_a_tier_answers_for_its_own_tensors_alone(copy, name, owner, other):
    edit_tensors(copy, lambda tensors: tensors.update({f"{name}_2": tensors.pop(name)}))
    other(copy)
    with pytest.raises(StartupError, match=f"{name} is missing; {name}_2 has no place"):
        owner(copy)


def test_a_head_is_tied_only_if_it_is_absent_or_equal(copy):
    untied, table = start_decoder(copy).weight_bytes, "model.text_model.embed_tokens.weight"
    edit_config(copy, lambda config: config.update(tie_word_embeddings=True))
    assert start_decoder(copy).weight_bytes == untied

    edit_tensors(copy, lambda tensors: tensors.update({"lm_head.weight": tensors[table].clone()}))
    tied = start_decoder(copy).weight_bytes
    assert tied == untied - load_file(copy / "model.safetensors")[table].nbytes
    edit_tensors(copy, lambda tensors: tensors.pop("lm_head.weight"))
    assert start_decoder(copy).weight_bytes == tied

    edit_config(copy, lambda config: config.update(tie_word_embeddings=False))
    with pytest.raises(StartupError, match=r"lm_head\.weight is missing"):
        start_decoder(copy)


def test_a_missing_folder_a_missing_config_a_cut_download_and_no_weights(copy, tmp_path):
    with pytest.raises(StartupError, match="is not a folder"):
        Checkpoint.find(str(tmp_path / "nothing"))
    with pytest.raises(StartupError, match=r"config\.json"):
        Checkpoint.find(str(tmp_path))
    weights = copy / "model.safetensors"
    for content, words in ((weights.read_bytes()[:-10], "cut short"), (b"version 1\n", "Git LFS")):
        weights.write_bytes(content)
        with pytest.raises(StartupError, match=words):
            weights_in(copy)
    weights.unlink()
    with pytest.raises(StartupError, match="has no weights"):
        weights_in(copy)


@pytest.mark.parametrize(
    ("single", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_the_fingerprint_tells_precisions_apart_but_not_files(tiny, copy, single, save):
    tensors = load_file(tiny / "model.safetensors")
    shard_of = {name: f"{rank % 2}-{single}" for rank, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({n: t for n, t in tensors.items() if shard_of[n] == shard}, copy / shard)
    (copy / f"{single}.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (copy / "model.safetensors").unlink()

    sharded = weights_in(copy)
    assert sharded.fingerprint() == weights_in(tiny).fingerprint()
    assert sharded.fingerprint() != weights_in(copy, "bfloat16").fingerprint()
    for name, tensor in tensors.items():
        assert torch.equal(sharded.read(name, *tensor.shape), tensor)


@pytest.mark.parametrize(
    ("single", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_an_index_counts_only_if_some_of_its_shards_are_there(tiny, copy, single, save):
    (copy / "model.safetensors").unlink()
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match=r"weights in 1\.safetensors"):
        weights_in(copy)
    save(load_file(tiny / "model.safetensors"), copy / single)
    assert weights_in(copy).fingerprint() == weights_in(tiny).fingerprint()
    save_file({"a": torch.zeros(1)}, copy / "1.safetensors")
    (copy / "model.safetensors").unlink(missing_ok=True)
    with pytest.raises(StartupError, match=r"weights in 2\.safetensors"):
        weights_in(copy)


def test_a_single_file_is_read_before_shards_as_in_transformers(tiny, copy, caplog):
    shard, index = "model-00001-of-00001.safetensors", copy / "model.safetensors.index.json"
    save_file({"a": torch.zeros(1)}, copy / shard)
    index.write_text(json.dumps({"weight_map": {"a": shard}}))
    assert weights_in(copy).fingerprint() == weights_in(tiny).fingerprint()
    assert f"not the shards beside it, such as {shard}" in caplog.text
    index.write_text(json.dumps({"weight_map": {"a": shard, "b": "model.safetensors"}}))
    assert weights_in(copy).stored.keys() == {"a", *weights_in(tiny).stored}


def test_the_fingerprints_that_batch_jobs_have_stored_still_hold(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "smolvlm"}')
    for name in ("preprocessor_config", "processor_config", "tokenizer", "tokenizer_config"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"name": name}))
    for name in ("video_preprocessor_config.json", "vocab.json", "merges.txt"):
        (tmp_path / name).write_text("{}")
    save_file({"b": torch.arange(1000.0), "a": torch.ones(3)}, tmp_path / "model.safetensors")
    assert weights_in(tmp_path, "bfloat16").fingerprint() == "27af59d31b05b2a7cf0bd5db11883a24"


def test_video_settings_tell_apart_the_models_that_read_them(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl"}')
    without = Checkpoint(tmp_path).metadata_digest
    (tmp_path / "video_preprocessor_config.json").write_text('{"max_pixels": 4096}')
    assert Checkpoint(tmp_path).metadata_digest != without


def test_views_in_a_bin_file_are_read_as_they_were_saved(copy):
    (copy / "model.safetensors").unlink()
    whole = torch.randn(6, 10).half()
    views = {"whole": whole, "rows": whole[2:5], "columns": whole[:, 3:7], "turned": whole.T}
    torch.save(views, copy / "pytorch_model.bin")
    for name, view in views.items():
        assert torch.equal(weights_in(copy).read(name, *view.shape), view.float())


def test_code_in_a_bin_file_is_not_run(copy):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(copy / "ran"),)

    (copy / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, copy / "pytorch_model.bin")
    with pytest.raises(StartupError, match="more than tensors"):
        weights_in(copy)
    assert not (copy / "ran").exists()
