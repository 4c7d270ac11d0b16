"""Creates and saves random weights, scaled so every position and pixel affects the output."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText


def randomised(config, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        torch.manual_seed(seed)
        for name, weight in sorted(stored(model).items()):
            weight.copy_(_random_like(name, weight))
    return model


def stored(model):
    """Returns the tensors to save. Like published files, it omits a tied LM head."""
    tensors = model.state_dict()
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    return tensors


def _random_like(name, weight):
    noise = torch.randn(weight.shape)
    if name.endswith("bias"):
        return 0.1 * noise
    if name.endswith("A_log"):  # Slow decay, so that a state remembers a whole prompt.
        return noise - 4
    if weight.dim() == 1:  # Norms and layer scales.
        return 1 + 0.2 * noise
    if any(table in name for table in ("pos_embed", "position_embedding", "cls_token")):
        return noise
    inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
    return 1.5 * inputs**-0.5 * noise


def save(tensors, folder, shards=1, suffix="safetensors"):
    stem, dump = {
        "safetensors": ("model", _save_safetensors),
        "bin": ("pytorch_model", torch.save),
    }[suffix]
    tensors = {name: tensor.contiguous().clone() for name, tensor in sorted(tensors.items())}
    if shards == 1:
        dump(tensors, folder / f"{stem}.{suffix}")
        return
    files = {
        name: f"{stem}-{number * shards // len(tensors) + 1:05}-of-{shards:05}.{suffix}"
        for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        dump({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps(index))


def _save_safetensors(tensors, path):
    save_file(tensors, path, metadata={"format": "pt"})
