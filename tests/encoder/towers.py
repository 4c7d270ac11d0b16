"""Loads our towers, and computes transformers' output for the same pixels."""

import numpy as np
import torch

from tandem_compute import cpu
from tandem_compute.loading.weights import Weights
from tandem_compute.reference import ReferenceOps
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.families.common.processor import image_settings
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.preprocessing import cut_cells
from tandem_encoder.tower.runner import Runner

# One of each tower. The other tiny checkpoints differ from these in the decoder alone.
TOWERS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "internvl_hf", "internvl_qwen2", "yi")


def load(checkpoint, kernels="auto", dtype="float32"):
    weights = Weights(checkpoint, dtype)
    ops = ReferenceOps() if kernels == "torch" else cpu.choose_ops(kernels, 1)
    return Runner(family_of(checkpoint).load_tower(weights, ops), torch.float32)


def noise(checkpoint, seed=0, frames=2, cells=(5, 7)):
    """One unit's pixels."""
    vision = checkpoint.config["vision_config"]
    if checkpoint.config["model_type"].startswith(("qwen", "glm")):
        shape = frames, *(2 * vision["patch_size"] * count for count in cells)
    else:
        side = checkpoint.config.get("force_image_size") or np.max(vision["image_size"])
        shape = 1, side, side
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def mixed_units(checkpoint):
    """Images and frame pairs. Their sizes differ, unless the family has tiles of one size."""
    kinds = (2, (5, 7)), (1, (4, 2)), (2, (4, 2)), (1, (1, 1))
    return [noise(checkpoint, seed, *kind) for seed, kind in enumerate(kinds)]


def chain_of(checkpoint, cells=(5, 7)):
    """Returns four units, and the cells and the chain that must give their exact rows.

    The second and the fourth repeat the unit before them, and only some of their cells run.
    """
    first, second = (noise(checkpoint, seed, cells=cells) for seed in range(2))
    units, cell = [first, first, second, second], family_of(checkpoint).cell
    masks = np.random.default_rng(0).random((4, *np.array(first.shape[1:3]) // cell)) < 0.4
    masks[::2] = True
    return units, cut_cells(units, masks, cell), Chain((), masks)


@torch.inference_mode()
def reference(twin, checkpoint, pixels, **options):
    """[rows, planes, width]"""
    settings = image_settings(checkpoint)
    levels = (pixels / 255 - settings["image_mean"]) / settings["image_std"]
    frames = torch.tensor(levels, dtype=torch.float32).permute(0, 3, 1, 2)
    if not hasattr(twin.model, "visual"):
        return twin.model.get_image_features(frames, **options).pooler_output.transpose(0, 1)
    side = settings["patch_size"]
    height, width = frames.shape[2] // side, frames.shape[3] // side
    pair = frames[[0, -1]].transpose(0, 1)
    patches = [
        pair[..., row * side : (row + 1) * side, column * side : (column + 1) * side].flatten()
        for top in range(0, height, 2)
        for left in range(0, width, 2)
        for row in (top, top + 1)
        for column in (left, left + 1)
    ]
    output = twin.model.visual(torch.stack(patches), torch.tensor([[1, height, width]]))
    return torch.stack([output.pooler_output, *getattr(output, "deepstack_features", [])], dim=1)


def all_rows(runner, units):
    return torch.cat(runner(units))


def error(rows, wanted):
    assert rows.shape == wanted.shape
    return float((rows.float() - wanted).norm() / wanted.norm())
