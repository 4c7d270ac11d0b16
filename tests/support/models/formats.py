"""Writes checkpoints in GPTQ, compressed-tensors and FP8, without using Tandem's code."""

import json
import math
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.models.awq import PACKED
from tests.support.models.tiny.weights import save

WITH_TOWER = re.compile(
    r".*\.(layers?|blocks)\.\d+\.(?!.*(mlp\.gate|norm|in_proj_[ab])\.).*\.weight"
)


def packed_columns(values):
    """Packs 4-bit values of [rows, columns] into int32 of [rows, columns / 8], lowest first."""
    values = functional.pad(values.long(), (0, -values.shape[1] % 8))
    return sum(values[:, nibble::8] << 4 * nibble for nibble in range(8)).int()


def four_bits(weight, group_size, is_symmetric, dtype):
    """Returns codes, zeros, scales and the dequantised weight. The last group may be short."""
    size = group_size if group_size > 0 else weight.shape[1]
    groups = weight.float().split(size, dim=1)
    low = torch.stack([group.amin(1).clamp(max=0) for group in groups], 1)
    high = torch.stack([group.amax(1).clamp(min=0) for group in groups], 1)
    spread = 2 * torch.maximum(-low, high) if is_symmetric else high - low
    scales = (spread / 15).clamp(min=1e-6).to(dtype)
    zeros = torch.full_like(low, 8) if is_symmetric else (-low / scales).round().clamp(0, 15)
    of_input = torch.arange(weight.shape[1]) // size
    codes = ((weight.float() / scales[:, of_input]).round() + zeros[:, of_input]).clamp(0, 15)
    return codes, zeros, scales, (codes - zeros[:, of_input]) * scales[:, of_input]


def pack_quantized(weight, group_size=32, is_symmetric=True):
    codes, zeros, scales, dense = four_bits(weight, group_size, is_symmetric, torch.bfloat16)
    stored = {
        "weight_packed": packed_columns(codes),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not is_symmetric:
        stored["weight_zero_point"] = packed_columns(zeros.T).T
    return stored, dense


def gptq(weight, group_size=32, version=1):
    codes, zeros, scales, dense = four_bits(weight, group_size, False, torch.float16)
    inputs = weight.shape[1]
    stored = {
        "qweight": packed_columns(codes).T,
        "qzeros": packed_columns((zeros.T - int(version == 1)) % 16),
        "scales": scales.T,
        "g_idx": torch.arange(inputs).int() // (group_size if group_size > 0 else inputs),
    }
    return stored, dense


def fp8(weight, block=(1, None), name="weight_scale", dims=2):
    """A side of None is the whole side."""
    height, width = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    peaks = functional.max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)[0]
    scales = peaks.clamp(min=1e-6) / 448
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
    each = each[: len(weight), : weight.shape[1]]
    codes = (weight.float() / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert math.prod(scales.shape[dims:]) == 1
    return {"weight": codes, name: scales.reshape(scales.shape[:dims])}, codes.float() * each


def stacked(pack, stack):
    """Packs each expert of a stack, and stacks the results."""
    tensors, dense = zip(*map(pack, stack), strict=True)
    return {n: torch.stack([each[n] for each in tensors]) for n in tensors[0]}, torch.stack(dense)


def compressed(*weights, **settings):
    """A compressed-tensors config, with one group for each of `weights`."""
    groups = {
        f"group_{number}": {
            "targets": ["Linear"],
            "weights": each,
            "format": "pack-quantized" if each["type"] == "int" else "float-quantized",
        }
        for number, each in enumerate(weights)
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups} | settings


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
FLOAT8 = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": False}
# For each: a function from a weight to (tensors by suffix, dequantised weight), and the config.
FORMATS = {
    "w4a16": (pack_quantized, compressed(INT4)),
    "w4a16_asymmetric": (
        partial(pack_quantized, is_symmetric=False),
        compressed(INT4 | {"symmetric": False}),
    ),
    "w4a16_by_channel": (
        partial(pack_quantized, group_size=-1),
        compressed(INT4 | {"strategy": "channel", "group_size": None}),
    ),
    "gptq": (gptq, GPTQ),
    "gptq_v2": (partial(gptq, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq_in_256s": (partial(gptq, group_size=256), GPTQ | {"group_size": 256}),
    "fp8_by_channel": (fp8, compressed(FLOAT8)),
    "fp8_by_tensor": (partial(fp8, block=(None, None), dims=0), {"quant_method": "fp8"}),
    "fp8_by_block": (
        partial(fp8, block=(32, 32), name="weight_scale_inv"),
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]},
    ),
    "fp8_by_large_block": (
        partial(fp8, block=(128, 128)),
        compressed(FLOAT8 | {"strategy": "block", "block_structure": [128, 128]}),
    ),
}


def quantise(folder, out, pack, settings, *, twin=None, layers=PACKED):
    """Writes the quantised model to `out`, and a dequantised copy to `twin`.

    `pack` can also be a dict from a part of a layer's name to its function, or to None for floats.
    """
    choices = pack if isinstance(pack, dict) else {"": pack}
    tensors, dense = {}, {}
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            chosen = next((each for part, each in choices.items() if part in name), None)
            if chosen and tensor.dim() == 2 and layers.fullmatch(name):
                stored, dense[name] = chosen(tensor)
                stem = name.removesuffix("weight")
                tensors |= {stem + suffix: each.contiguous() for suffix, each in stored.items()}
            elif chosen and tensor.dim() == 3 and ".experts." in name:
                stored, dense[name] = stacked(chosen, tensor)
                tensors |= {name + n.removeprefix("weight"): each for n, each in stored.items()}
            else:
                tensors[name] = dense[name] = tensor
    for target, content in ({out: tensors, twin: dense} if twin else {out: tensors}).items():
        weights = shutil.ignore_patterns("*.safetensors", "*.index.json")
        shutil.copytree(folder, target, ignore=weights, dirs_exist_ok=True)
        save(content, target, shards=2, suffix="safetensors")
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return out
