"""The tensor names of published checkpoints, loaded on the meta device."""

import json
import shutil

import pytest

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
    assert encoder.uses + decoder.uses == dict.fromkeys(weights.stored, 1)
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


def test_glm_4_5v_shards_four_ways(tmp_path):
    weights = glm_4_5v(tmp_path / "model")
    whole = dry_run_decoder(weights).bytes
    for rank in range(4):
        assert dry_run_decoder(weights, rank, 4).bytes == pytest.approx(whole / 4, rel=0.005)
