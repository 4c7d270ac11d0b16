"""A checkpoint with random weights for each family, in its published layout.

`overrides` replace the language model's settings, by their published names. `vision` replaces the
vision tower's settings, by their names in transformers. `dtype` is the type of the stored weights.
A checkpoint's twin is the transformers model that has the same weights.
"""

import json

import torch

from tests.support.models.tiny import glm, internvl, qwen, weights

_RECIPES = {
    "qwen2_vl": qwen.qwen2_vl,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl_moe,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5_moe,
    "glm4v": glm.glm4v,
    "glm4v_moe": glm.glm4v_moe,
    "internvl_hf": internvl.internvl_hf,
    "internvl_qwen2": internvl.internvl_qwen2,
    "internlm2": internvl.internlm2,
    "yi": internvl.yi,
}
FAMILIES = tuple(_RECIPES)
ORIGINAL_INTERNVL = ("internvl_qwen2", "internlm2", "yi")


def recipe(name, overrides, vision):
    return _RECIPES[name](overrides, vision)


def write(name, folder, *, seed=0, dtype=torch.float32, vision=None, **overrides):
    recipe = _RECIPES[name](overrides, vision or {})
    write_files(folder, {**recipe.files, "config.json": recipe.published_config})
    tensors = weights.stored(weights.randomised(recipe.twin_config, seed).to(dtype))
    weights.save(recipe.as_published(tensors), folder, recipe.shards, recipe.suffix)
    return folder


def twin(name, *, seed=0, dtype=torch.float32, vision=None, **overrides):
    """Returns the transformers model whose weights `write` stores for the same arguments."""
    model = weights.randomised(_RECIPES[name](overrides, vision or {}).twin_config, seed)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype).float()
    return model


def write_twin(name, folder, *, save_original_format=False, **overrides):
    """Saves the twin with transformers 5, and adds the published tokenizer and processor files."""
    write_files(folder, _RECIPES[name]({}, {}).files)
    ends = folder / "generation_config.json"
    published_ends = ends.read_text()
    twin(name, **overrides).save_pretrained(folder, save_original_format=save_original_format)
    ends.write_text(published_ends)
    return folder


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        text = json.dumps(content, indent=1) if isinstance(content, dict) else content
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
