"""Writes a checkpoint of any size with random weights, about as fast as the disk allows.

Drawing billions of numbers would take minutes. So each tensor is copied from a pool of a few
million random values, from an offset that depends on its name.
"""

import json
import math
import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForImageTextToText

from benchmarks.gpu_report.models.shapes import Shape
from tests.support.models import awq, tiny
from tests.support.models.tiny.weights import stored

_POOL = 4_194_301  # A prime, so that no two rows of a matrix start at the same place in it.
_SHARD_BYTES = 1 << 29
_MAX_WRITERS = 8
# Codes are uniform from 0 to 15 and zeros are 7 or 8, so this is the deviation of code - zero.
_CODE_DEVIATION = 4.6
_HEAD = "lm_head.weight"
_TOKEN_PIXELS = 28 * 28


def write(shape: Shape, folder: Path) -> int:
    """Writes the checkpoint, and returns the size of its tensors in bytes."""
    tiny.write_files(folder, files_of(shape))
    tensors = layout(shape)
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"It needs {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. Name another folder "
            "with --scratch, or run fewer jobs with --only."
        )
    shards: list[list[str]] = [[]]
    for name in tensors:
        if sum(tensors[earlier].nbytes for earlier in shards[-1]) > _SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    names = {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}

    def write_shard(file: str) -> None:
        drawn = {name: _random_tensor(name, tensors) for name in names[file]}
        save_file(drawn, folder / file, metadata={"format": "pt"})

    with ThreadPoolExecutor(min(os.cpu_count(), _MAX_WRITERS)) as writers:
        list(writers.map(write_shard, names))
    weight_map = {name: file for file, shard in names.items() for name in shard}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return size


def layout(shape: Shape) -> dict[str, Tensor]:
    """The published tensors, on the meta device."""
    recipe = tiny.recipe(shape.family, shape.text, shape.vision)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(recipe.twin_config, dtype=shape.dtype)
    tensors = {}
    for name, tensor in recipe.as_published(stored(model)).items():
        if shape.awq_group and tensor.dim() == 2 and awq.PACKED.fullmatch(name):
            layer, (outputs, inputs) = name.removesuffix("weight"), tensor.shape
            groups = inputs // shape.awq_group
            tensors[f"{layer}qweight"] = tensor.new_empty(inputs, outputs // 8, dtype=torch.int32)
            tensors[f"{layer}qzeros"] = tensor.new_empty(groups, outputs // 8, dtype=torch.int32)
            tensors[f"{layer}scales"] = tensor.new_empty(groups, outputs)
        else:
            tensors[name] = tensor
    return tensors


def files_of(shape: Shape) -> dict:
    """Every file but the weights. The tokenizer is small, so most token ids have no text."""
    recipe = tiny.recipe(shape.family, shape.text, shape.vision)
    config = dict(recipe.published_config)
    config["dtype" if "dtype" in config else "torch_dtype"] = str(shape.dtype).split(".")[1]
    if shape.awq_group:
        settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
        config["quantization_config"] = settings | {"group_size": shape.awq_group}
    files = {**recipe.files, "config.json": config}
    for name in files.keys() & {"preprocessor_config.json", "video_preprocessor_config.json"}:
        if "size" in files[name]:  # GLM's limit counts both frames of a pair.
            files[name]["size"]["longest_edge"] = 2 * shape.max_image_tokens * _TOKEN_PIXELS
        else:
            files[name]["max_pixels"] = shape.max_image_tokens * _TOKEN_PIXELS
    return files


def _random_tensor(name: str, tensors: dict[str, Tensor]) -> Tensor:
    like = tensors[name]
    if name.endswith("qweight"):
        pool = _words(zeros=False)
    elif name.endswith("qzeros"):
        pool = _words(zeros=True)
    elif name.endswith("scales"):
        inputs = len(tensors[name.removesuffix("scales") + "qweight"])
        scale = inputs**-0.5 / _CODE_DEVIATION
        pool = _normal(scale, scale / 8, like.dtype)
    elif name.endswith("bias"):
        pool = _normal(0, 0.1, like.dtype)
    elif like.dim() == 1:
        pool = _normal(1, 0.2, like.dtype)
    else:
        pool = _normal(0, _deviation(name, tensors), like.dtype)

    flat, filled = torch.empty(like.numel(), dtype=like.dtype), 0
    start = zlib.crc32(name.encode()) % _POOL
    while filled < len(flat):
        piece = pool[start : start + len(flat) - filled]
        flat[filled : filled + len(piece)] = piece
        filled, start = filled + len(piece), 0
    return flat.view(like.shape)


def _deviation(name: str, tensors: dict[str, Tensor]) -> float:
    """A standard deviation with which a layer keeps its input's scale, and logits have std 2.

    With larger weights, 28 layers amplify 16-bit rounding past the limit of `tandem verify`.
    """
    inputs, is_table = math.prod(tensors[name].shape[1:]), name.endswith("embed_tokens.weight")
    if name == _HEAD or (is_table and _HEAD not in tensors):
        return 2 * inputs**-0.5
    return 1 if is_table else inputs**-0.5


@cache
def _normal(mean: float, deviation: float, dtype: torch.dtype) -> Tensor:
    noise = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))
    return (mean + deviation * noise).to(dtype)


@cache
def _words(*, zeros: bool) -> Tensor:
    words = torch.randint(-(2**31), 2**31, (_POOL,), generator=torch.Generator().manual_seed(0))
    if zeros:
        words = 0x77777777 + (words & 0x11111111)  # Each nibble is 7 or 8.
    return words.int()
