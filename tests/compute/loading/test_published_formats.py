"""The quantisation of published checkpoints, loaded on the meta device."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tandem_compute.loading.dry_run import DryRunLoad, tier_of
from tandem_compute.loading.tensor_files import StoredTensor
from tandem_compute.loading.weights import Weights
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.model.quantization import Scheme
from tests.support.models.published import published
from tests.support.models.shapes import dry_run_decoder

pytestmark = pytest.mark.slow


def read(name):
    return json.loads(published(name).read_text())


def plain_shapes(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}


def stored(*shape, dtype=torch.bfloat16):
    return StoredTensor(Path(), shape, dtype, 0, 0)


def check_decoder(folder, tensors):
    """Checks its memory against its files' size. Returns the number of layers in each scheme."""
    weights = Weights(Checkpoint(folder), "bfloat16", tensors)
    packed = mock.patch.object(DryRunLoad, "_packed", autospec=True, side_effect=DryRunLoad._packed)
    with packed as reads:
        size = dry_run_decoder(weights).bytes
    own = [each for name, each in tensors.items() if tier_of(name) == "decoder"]
    assert size == pytest.approx(sum(math.prod(t.shape) * t.dtype.itemsize for t in own), rel=0.04)
    assert dry_run_decoder(weights, 1, 2).bytes == pytest.approx(size / 2, rel=0.02)
    return Counter(call.args[1].scheme for call in reads.call_args_list)


def test_w4a16_with_two_group_sizes_and_layers_left_in_16_bits(tmp_path):
    shapes = plain_shapes(tmp_path, read("Qwen3.6-27B-W4A16/config.json"))
    index = read("Qwen3.6-27B-W4A16/reconstructed.model.safetensors.index.json")["weight_map"]

    def tensor(name):
        if name in shapes:
            return stored(*shapes[name])
        if name.startswith("mtp.") or name.endswith("weight_shape"):
            return stored(2)
        layer, _, suffix = name.rpartition(".")
        outputs, inputs = shapes[f"{layer}.weight"]
        return {
            "weight_packed": stored(outputs, inputs // 8, dtype=torch.int32),
            "weight_scale": stored(outputs, inputs // 128),
            "weight_zero_point": stored(outputs // 8, inputs // 128, dtype=torch.int32),
        }[suffix]

    assert [scheme.inputs for scheme in Checkpoint(tmp_path).schemes()] == [128, 32]
    layers = check_decoder(tmp_path, {name: tensor(name) for name in index})
    # All MLPs, 16 layers of attention and 48 gated-delta layers, but for their `a` and `b`.
    assert layers == {Scheme("pack-quantized", 128): 64 * 3 + 16 * 4 + 48 * 3}


def test_fp8_in_blocks_with_stacked_experts_and_routers_left_in_16_bits(tmp_path):
    """The settings are those of the text model that Qwen3-VL-30B-A3B is built on."""
    config, tensors = read("Qwen3-VL-30B-A3B/config.json"), {}
    for name, shape in plain_shapes(tmp_path, config).items():
        if ".experts." in name:
            shape = shape[0], shape[2], shape[1]
        if re.search(r"language_model\.layers\..*_proj", name):
            tensors[name] = stored(*shape, dtype=torch.float8_e4m3fn)
            blocks = *shape[:-2], shape[-2] // 128, shape[-1] // 128
            tensors[f"{name}_scale_inv"] = stored(*blocks, dtype=torch.float32)
        else:
            tensors[name] = stored(*shape)
    config["quantization_config"] = read("Qwen3-30B-A3B-FP8/config.json")["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert check_decoder(tmp_path, tensors) == {Scheme("fp8", 128, 128): 48 * (4 + 128 * 3)}
