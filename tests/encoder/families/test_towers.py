import json
import shutil
import weakref

import pytest
import torch

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.common import attention
from tandem_encoder.families.dynamic_resolution import tower as dynamic_tower
from tests.encoder.towers import TOWERS, error, load, mixed_units, noise, reference
from tests.support.models.tiny import twin, write_twin

FLOAT32 = 1e-5
KERNELS = ("auto", "torch")


def rows_of(checkpoint, pixels, *settings):
    return load(checkpoint, *settings)([pixels])[0]


def edited(checkpoint, folder, **settings):
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config | settings))
    return Checkpoint(folder)


@pytest.mark.parametrize("name", [*TOWERS, "glm4v_moe"])
def test_a_tower_gives_transformers_rows_on_the_kernels_and_on_torch(written, name):
    checkpoint, model = written(name), twin(name)
    for kernels in KERNELS:
        tower = load(checkpoint, kernels)
        for frames, cells in ((2, (5, 7)), (1, (4, 2)), (1, (1, 1))):
            pixels = noise(checkpoint, frames, frames, cells)
            assert error(tower([pixels])[0], reference(model, checkpoint, pixels)) < FLOAT32


@pytest.mark.parametrize("name", ["qwen3_vl", "internvl_hf"])
def test_a_head_size_of_72_gives_transformers_rows(written, name):
    vision = {"hidden_size": 144}  # Two heads of 72.
    checkpoint = written(name, vision=vision)
    wanted = reference(twin(name, vision=vision), checkpoint, noise(checkpoint))
    assert error(rows_of(checkpoint, noise(checkpoint)), wanted) < FLOAT32


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_large_picture_is_encoded_in_pieces_to_the_same_rows(written, monkeypatch, kernels):
    checkpoint = written("qwen2_5_vl")
    whole = rows_of(checkpoint, noise(checkpoint), kernels)
    monkeypatch.setattr(attention, "_SCORES_PER_CALL", 1)
    monkeypatch.setitem(dynamic_tower._PATCHES_PER_MLP, "cpu", 33)
    assert error(rows_of(checkpoint, noise(checkpoint), kernels), whole) < FLOAT32


@pytest.mark.parametrize("name", ["qwen2_vl", "internvl_hf"])
def test_the_names_that_transformers_5_saves_are_read_too(written, name, tmp_path):
    checkpoint, resaved = written(name), Checkpoint(write_twin(name, tmp_path))
    pixels = noise(checkpoint)
    assert torch.equal(rows_of(resaved, pixels), rows_of(checkpoint, pixels))


@pytest.mark.parametrize("layer", [-2, 1, 0])
def test_internvl_can_stop_before_its_last_layer(written, tmp_path, layer):
    checkpoint, model = edited(written("yi"), tmp_path, select_layer=layer), twin("yi")
    options = {"vision_feature_layer": layer, "output_hidden_states": True}
    wanted = reference(model, checkpoint, noise(checkpoint), **options)
    assert error(rows_of(checkpoint, noise(checkpoint)), wanted) < FLOAT32
    assert error(rows_of(written("yi"), noise(checkpoint)), wanted) > 0.01


def test_a_layer_that_is_not_there_is_named(written, tmp_path):
    with pytest.raises(StartupError, match="layer -4 of a tower of 2"):
        load(edited(written("yi"), tmp_path, select_layer=-4))


def test_internvls_first_pixel_shuffle_goes_by_columns(written, tmp_path):
    checkpoint = written("yi")
    by_rows = rows_of(checkpoint, noise(checkpoint))
    by_columns = rows_of(edited(checkpoint, tmp_path, ps_version="v1"), noise(checkpoint))
    assert torch.equal(by_columns, by_rows[[0, 3, 6, 1, 4, 7, 2, 5, 8]])


@pytest.mark.parametrize("name", ["smolvlm", *TOWERS])
def test_16_bit_integers_lose_less_than_storing_the_rows_in_bf16(written, name, monkeypatch):
    checkpoint, capabilities = written(name), dict(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities | {"amx_bf16": False})
    pixels = noise(checkpoint)
    exact = rows_of(checkpoint, pixels, "torch", "bfloat16")
    assert error(rows_of(checkpoint, pixels, "auto", "bfloat16"), exact) < error(
        exact.bfloat16(), exact
    )


@pytest.mark.parametrize("name", ["smolvlm", *TOWERS])
def test_16_bits_on_torch_agree_with_float32_to_their_precision(written, name, monkeypatch):
    """As on a GPU, and in bf16 on a CPU with matrix units."""
    checkpoint = written(name)
    pixels = noise(checkpoint, cells=(2, 3))
    wide = rows_of(checkpoint, pixels, "torch")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    for dtype in ("bfloat16", "float16"):
        narrow, kind = rows_of(checkpoint, pixels, "torch", dtype), getattr(torch, dtype)
        assert torch.equal(narrow, narrow.to(kind).float())
        assert 0 < error(narrow, wide) < 4 * torch.finfo(kind).eps


@pytest.mark.parametrize("name", ["smolvlm", *TOWERS])
def test_units_in_one_call_give_the_rows_of_each_alone(written, name):
    checkpoint = written(name)
    units = mixed_units(checkpoint)
    for kernels in KERNELS:
        tower = load(checkpoint, kernels)
        for rows, unit in zip(tower(units), units, strict=True):
            assert error(rows, tower([unit])[0]) < FLOAT32


@pytest.mark.parametrize("name", ["qwen2_vl", "glm4v"])
def test_the_embedded_patches_are_freed_before_the_last_layer(written, name):
    checkpoint, embedded, is_alive = written(name), [], []
    runner = load(checkpoint, "torch")
    tower = runner._tower
    tower._embed.register_forward_hook(lambda _, __, out: embedded.append(weakref.ref(out)))
    tower._vision.merger.register_forward_hook(
        lambda *_: is_alive.append(embedded[0]() is not None)
    )
    runner([noise(checkpoint)])
    assert is_alive == [False]
