"""The tensor names of published checkpoints, loaded on the meta device."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tandem_compute.loading.dry_run import dry_run_load
from tandem_encoder.families.registry import family_of
from tests.support.models.published import published
from tests.support.models.shapes import dry_run_decoder, without_values


def read(name):
    return json.loads(published(name).read_text())


def glm_4_5v(folder):
    shutil.copytree(published("GLM-4.1V-9B-Thinking"), folder, copy_function=shutil.copyfile)
    shutil.copyfile(published("derived/GLM-4.5V/config.json"), folder / "config.json")
    return without_values(folder, read("derived/GLM-4.5V/tensor_shapes.json"))


def check_each_is_read_once(weights):
    """Returns the bytes of both tiers together."""
    encoder = dry_run_load("encoder", weights, family_of(weights.checkpoint).load_tower)
    decoder = dry_run_decoder(weights)
    uses = encoder.uses + decoder.uses  # It also has the layers within stacks of experts.
    assert set(uses.values()) == {1} and uses.keys() >= weights.stored.keys()
    return encoder.bytes + decoder.bytes


@pytest.mark.parametrize(
    ("name", "other_files_from", "stored_bytes_a_weight"),
    [
        ("Qwen2-VL-7B-finetune", None, 4),
        ("Qwen2.5-VL-7B-Instruct", None, 2),
        ("Qwen3-VL-8B-finetune", "Qwen3-VL-4B-Instruct", 2),
        ("InternVL-8B-InternLM2-finetune", "InternVL2-2B", 4),
    ],
)
def test_every_name_in_an_index_is_read_once(
    tmp_path, name, other_files_from, stored_bytes_a_weight
):
    for source in (other_files_from or name, name):
        for file in published(source).glob("*.json"):
            shutil.copyfile(file, tmp_path / file.name)
    index = read(f"{name}/model.safetensors.index.json")
    weights = without_values(tmp_path, dict.fromkeys(index["weight_map"]), "float32")
    # An index has no shapes, but those that the config implies must add up to its size.
    parameters = index["metadata"]["total_size"] / stored_bytes_a_weight
    assert check_each_is_read_once(weights) == 4 * parameters


def test_all_18_106_tensors_of_glm_4_5v_are_read_once_in_their_shapes(tmp_path):
    weights = glm_4_5v(tmp_path / "model")
    assert len(weights.stored) == 18_106
    assert check_each_is_read_once(weights) == pytest.approx(2 * 107_710_933_120, rel=0.001)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen3.5-0.8B", 0.85),
        pytest.param("Qwen3.5-27B", 27.4, marks=pytest.mark.slow),
        pytest.param("Qwen3.5-35B-A3B", 35.1, marks=pytest.mark.slow),
        pytest.param("Qwen3-VL-30B-A3B", 31.1, marks=pytest.mark.slow),
    ],
)
def test_the_tensors_that_transformers_makes_of_a_config_are_read_once(tmp_path, name, billions):
    for source in ("Qwen3-VL-4B-Instruct", name):
        for file in published(source).glob("*config.json"):
            shutil.copyfile(file, tmp_path / file.name)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    shapes = {
        key: (weight.mT if "VL" in name and ".experts." in key else weight).shape
        for key, weight in model.named_parameters()
    }
    weights = without_values(tmp_path, shapes, "float32")
    assert check_each_is_read_once(weights) == 4 * model.num_parameters()
    assert model.num_parameters() == pytest.approx(billions * 1e9, rel=0.01)
    whole = dry_run_decoder(weights).bytes
    assert dry_run_decoder(weights, 3, 4).bytes == pytest.approx(whole / 4, rel=0.02)


@pytest.mark.slow
def test_a_published_qwen3_5_with_its_experts_apart_has_the_decoder_s_names(tmp_path):
    text = read("Qwen3.5-35B-A3B/reap-25b.config.json")  # This copy has no tower.
    config = read("Qwen3.5-35B-A3B/config.json") | {"text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = read("Qwen3.5-35B-A3B/reap-25b.model.safetensors.index.json")["weight_map"]
    weights = without_values(tmp_path, dict.fromkeys(names))
    assert dry_run_decoder(weights).uses == dict.fromkeys(names, 1)


def test_glm_4_5v_shards_four_ways(tmp_path):
    weights = glm_4_5v(tmp_path / "model")
    whole = dry_run_decoder(weights).bytes
    for rank in range(4):
        assert dry_run_decoder(weights, rank, 4).bytes == pytest.approx(whole / 4, rel=0.005)
