"""Quantised formats: how each is read, chosen for a layer, counted in memory, or refused."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tandem_compute.loading.dry_run import dry_run_load
from tandem_compute.loading.stacks import dequantized_stack, unstacked
from tandem_compute.loading.weights import Weights
from tandem_compute.matrices import dense, fuse
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tests.support.models import awq
from tests.support.models.formats import (
    FLOAT8,
    FORMATS,
    GPTQ,
    INT4,
    compressed,
    fp8,
    gptq,
    pack_quantized,
    stacked,
)

F32 = torch.float32


def weights_of(folder, settings, dtype="float32", **layers):
    tensors = {f"{layer}.{n}": t.contiguous() for layer in layers for n, t in layers[layer].items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return Weights(Checkpoint(folder), dtype)


def dry_run(weights, *layers, shape=(16, 128)):
    def load(empty, ops):
        ops.linear(fuse([empty.matrix(layer, *shape) for layer in layers]))

    return dry_run_load("decoder", weights, load)


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_and_a_ranks_columns_are_read_packed_and_exactly(tmp_path, name):
    pack, settings = FORMATS[name]
    # The smallest scales are below float16's normal range.
    stored, whole = pack(torch.randn(140, 576) * torch.logspace(-5, 0, 140)[:, None])
    weights = weights_of(tmp_path, settings, up=stored)
    for rows in (None, range(13, 135), [139, 3, 3, 20]):
        for columns in (None, range(128, 384), range(320, 576)):
            matrix = weights.matrix("up", 140, 576, rows, columns)
            expected = whole[list(rows or range(140))][:, list(columns or range(576))]
            assert torch.equal(matrix.dequantized(), expected)
            assert matrix.nbytes < expected.numel() * (1.13 if "fp8" in name else 0.6)
    assert torch.equal(weights.read("up.weight", 140, 576), whole)
    assert weights.quantized_layers() == {"up": (140, 576)}
    assert dry_run(weights, "up", shape=(140, 576)).bytes == weights.matrix("up", 140, 576).nbytes


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_stay_in_fp8(tmp_path, is_transposed):
    pack, settings = FORMATS["fp8_by_block"]
    stack = torch.randn(3, 128, 96)
    stored, whole = stacked(pack, stack.mT if is_transposed else stack)
    stored = {suffix.replace("weight", "gate_up_proj"): each for suffix, each in stored.items()}
    weights = weights_of(tmp_path, settings, experts=stored)
    assert torch.equal(dequantized_stack(weights, "experts.gate_up_proj"), whole)
    with unstacked(weights, "experts.", 3, 96, 64):
        for expert, expected in enumerate(whole.mT if is_transposed else whole):
            matrix = weights.matrix(f"experts.{expert}.up_proj", 64, 96, [63, 0], range(32, 96))
            assert torch.equal(matrix.dequantized(), expected[[127, 64], 32:])


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_nan_in_fp8_is_refused(tmp_path, nan):
    stored, _ = fp8(torch.randn(16, 128))
    stored["weight"].view(torch.uint8)[9, 77] = nan
    with pytest.raises(StartupError, match=r"up\.weight holds NaN"):
        weights_of(tmp_path, compressed(FLOAT8), up=stored).matrix("up", 16, 128)


def test_awq_marlin_is_awq(tmp_path):
    stored, expected = awq.rounded(torch.randn(16, 128), 64)
    weights = weights_of(tmp_path, {"quant_method": "awq_marlin", "group_size": 64}, up=stored)
    assert torch.equal(weights.matrix("up", 16, 128).dequantized(), expected)


def test_each_layer_has_its_own_format_and_any_of_them_can_be_fused(tmp_path):
    weight = torch.randn(16, 128)
    layers = {
        "fine": pack_quantized(weight),
        "coarse": pack_quantized(weight, 128),
        "asymmetric": pack_quantized(weight, 32, is_symmetric=False),
        "channel": fp8(weight),
        "block": fp8(weight, (8, 32)),
        "plain": ({"weight": weight}, weight),
    }
    blocks = FLOAT8 | {"strategy": "block", "block_structure": [8, 32]}
    schemes = INT4, INT4 | {"group_size": 128}, INT4 | {"symmetric": False}, FLOAT8, blocks
    weights = weights_of(tmp_path, compressed(*schemes), **{n: s for n, (s, _) in layers.items()})
    assert weights.group_size == 128
    for names, stays_packed in (
        (["coarse", "fine", "asymmetric"], True),
        (["channel", "block"], True),
        (["fine", "plain"], False),
        (["fine", "block"], False),
    ):
        fused = fuse([weights.matrix(name, 16, 128) for name in names])
        assert torch.equal(dense(fused, F32), torch.cat([layers[name][1] for name in names]))
        assert isinstance(fused, torch.Tensor) != stays_packed
    assert dry_run(weights, *layers).bytes == 6 * weight.nbytes


def test_gptq_settings_for_some_layers_are_followed(tmp_path):
    stored, expected = gptq(torch.randn(16, 128), 64)
    settings = GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:up": {"group_size": 64}}}
    weights = weights_of(tmp_path, settings, up=stored)
    assert torch.equal(weights.matrix("up", 16, 128).dequantized(), expected)


def test_act_order_that_the_config_does_not_mention_is_refused(tmp_path):
    stored, _ = gptq(torch.randn(16, 128))
    weights = weights_of(tmp_path, GPTQ, up=stored | {"g_idx": stored["g_idx"].flip(0)})
    with pytest.raises(StartupError, match=r"up\.g_idx shows GPTQ's act-order"):
        weights.matrix("up", 16, 128)


def test_a_bias_that_the_model_lacks_is_skipped_only_if_it_is_zero(tmp_path):
    stored, _ = gptq(torch.randn(16, 128))
    assert dry_run(weights_of(tmp_path, GPTQ, up=stored | {"bias": torch.zeros(16)}), "up").bytes
    with pytest.raises(StartupError, match=r"up\.bias has no place"):
        dry_run(weights_of(tmp_path, GPTQ, up=stored | {"bias": torch.ones(16)}), "up")


def test_scales_for_activations_and_the_kv_cache_are_skipped(tmp_path):
    stored = fp8(torch.randn(16, 128))[0] | {"input_scale": torch.ones(1)}
    weights = weights_of(tmp_path, compressed(FLOAT8), up=stored, attn={"k_scale": torch.ones(1)})
    assert set(dry_run(weights, "up").uses) == {"up.weight", "up.weight_scale"}


@pytest.mark.parametrize(
    ("name", "lost", "words"),
    [
        ("w4a16_asymmetric", "weight_zero_point", "weight_zero_point is missing"),
        ("gptq", "scales", "scales is missing"),
        ("fp8_by_block", "weight_scale_inv", "holds FP8, but has no scale"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, lost, words):
    pack, settings = FORMATS[name]
    stored, _ = pack(torch.randn(16, 128))
    del stored[lost]
    with pytest.raises(StartupError, match=words):
        dry_run(weights_of(tmp_path, settings, up=stored), "up")


FLOAT4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (compressed(FLOAT8, FLOAT4), "NVFP4"),
        (compressed(FLOAT4 | {"group_size": 32}), "MXFP4"),
        (compressed(FLOAT8 | {"strategy": "group", "group_size": 32}), "MXFP8"),
        (compressed(INT4 | {"num_bits": 8}), "int8 weights"),
        (compressed(INT4 | {"actorder": "group"}), "act-order"),
        (compressed(INT4 | {"group_size": 16}), "groups of 16"),
        (compressed(INT4, transform_config={"config_groups": {"u": {}}}), "rotations"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed({"type": "int"}), "Cannot read the model's quantization_config.*num_bits"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method bitsandbytes"),
        ({"load_in_8bit": True}, "quant_method bitsandbytes"),
        ({"quant_method": "auto-round", "bits": 4}, "quant_method auto-round"),
        ({"quant_method": "mxfp4"}, "quant_method mxfp4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"desc_act": True}, "act-order"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_from_the_config_alone(tmp_path, settings, words):
    config = {"text_config": {"quantization_config": settings}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=words):
        Weights(Checkpoint(tmp_path), "float32")


def test_modelopt_is_refused_by_name_if_only_its_own_file_describes_it(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(StartupError, match="ModelOpt's NVFP4"):
        weights_of(tmp_path, None)
