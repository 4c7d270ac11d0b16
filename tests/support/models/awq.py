"""Quantises a checkpoint's decoder to AWQ's GEMM layout, without using Tandem's code."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file

from tests.support.models.tiny.weights import save

PACKED = re.compile(r"(?!.*(vis|connector|mlp\.gate\.)).*\.layers\.\d+\..*\.weight")


def packed_columns(values):
    """Packs 4-bit values of shape [rows, columns] into int32 of shape [rows, columns / 8]."""
    words = torch.zeros(len(values), values.shape[1] // 8, dtype=torch.int64)
    for nibble, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        words += values[:, column::8].long() * 16**nibble
    return torch.where(words < 2**31, words, words - 2**32).int()


def rounded(weight, group_size):
    """Returns the AWQ tensors by suffix, and the dequantised [outputs, inputs] weight."""
    groups = weight.float().T.unflatten(0, (-1, group_size))
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-4).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    stored = {
        "qweight": packed_columns(codes.flatten(0, 1)),
        "qzeros": packed_columns(zeros[:, 0]),
        "scales": scales[:, 0].half(),
    }
    return stored, ((codes - zeros) * scales).flatten(0, 1).T


def quantise(folder, out, group_size=32, *, twin=None):
    """Writes the AWQ model to `out`, and a dequantised copy to `twin`, in the same file format."""
    is_bin = any(folder.glob("*.bin"))
    tensors, dense = {}, {}
    for file in folder.glob("*.bin" if is_bin else "*.safetensors"):
        for name, tensor in (torch.load if is_bin else load_file)(file).items():
            if tensor.dim() == 2 and PACKED.fullmatch(name):
                stored, dense[name] = rounded(tensor, group_size)
                tensors |= {name.removesuffix("weight") + part: t for part, t in stored.items()}
            else:
                tensors[name] = dense[name] = tensor
    targets = {out: tensors, twin: dense} if twin else {out: tensors}
    for target, content in targets.items():
        weights = shutil.ignore_patterns("*.bin", "*.safetensors", "*.index.json")
        shutil.copytree(folder, target, ignore=weights, dirs_exist_ok=True)
        save(content, target, shards=2, suffix="bin" if is_bin else "safetensors")
    config = json.loads((out / "config.json").read_text())
    settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
    config.get("llm_config", config)["quantization_config"] = settings | {"group_size": group_size}
    (out / "config.json").write_text(json.dumps(config))
    return out
