"""Runs the blocks of a Qwen or GLM tower, over patches that are grouped by cell.

The layers come from transformers. The loop over them is ours, so that one attention kernel gets
the rotary embedding and the windows, and so that no shape has to be read back from a GPU.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Ops
from tandem_core.model.checkpoint import Json
from tandem_encoder.families.common.attention import AttentionWindows
from tandem_encoder.families.common.base import Devices
from tandem_encoder.families.common.modules import ModuleLoader, prefix_of
from tandem_encoder.families.dynamic_resolution.layout import DynamicResolutionFamily

# The MLP runs on this many patches at a time, which bounds the memory of its activations.
_PATCHES_PER_MLP = {"cpu": 512, "gpu": 16384}


@dataclass(frozen=True, slots=True)
class Patches:
    """A picture's patches, grouped by cell. Cells, and the patches in a cell, are row-major."""

    height: int
    width: int
    merge: int  # Patches along a side of a cell.

    @property
    def order(self) -> NDArray[np.int64]:
        """For each patch, its row-major index in the whole picture."""
        cells = self.height // self.merge, self.merge, self.width // self.merge, self.merge
        return np.arange(self.height * self.width).reshape(cells).transpose(0, 2, 1, 3).ravel()

    def interpolate(self, table: Tensor, mode: str, *, align_corners: bool) -> Tensor:
        """Stretches a square position embedding table over the picture. One row for each patch."""
        side = math.isqrt(len(table))
        square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        size = self.height, self.width
        stretched = functional.interpolate(square, size, mode=mode, align_corners=align_corners)
        order = torch.from_numpy(self.order).to(table.device)
        return stretched[0].flatten(1).T.index_select(0, order).to(table.dtype)


class DynamicResolutionTower(ABC):
    def __init__(
        self, family: DynamicResolutionFamily, weights: Weights, ops: Ops, devices: Devices
    ) -> None:
        config = {k: v for k, v in family.vision_config.items() if k != "model_type"}
        with torch.device("meta"):
            vision = self._build(config, family.width)
        self._vision, self._config = vision, vision.config
        loader = ModuleLoader(weights, ops, devices)
        prefix = prefix_of(weights, ("model.visual.", "visual."), "patch_embed.proj.weight")
        self._load_start(loader, prefix)
        for index in loader.place_layers(len(vision.blocks)):
            self._load_block(loader, prefix, index)
        self._load_end(loader, prefix)
        self._attention, self._devices = loader.attention, loader.layer_devices
        self._normalise = loader.normaliser(family.normalisation)

    @torch.inference_mode()
    def __call__(self, pixels: Tensor) -> Tensor:
        units, _, height, width, _ = pixels.shape
        side, merge = self._config.patch_size, self._config.spatial_merge_size
        patches = Patches(height // side, width // side, merge)
        # No variable holds the embedded patches, so their memory is freed after the first block.
        planes = self._encode(self._embed(self._patchify(pixels, patches)), patches)
        rows = torch.stack([plane.to(planes[0].device) for plane in planes], dim=1)
        return rows.view(units, -1, *rows.shape[1:])

    @abstractmethod
    def _build(self, config: Json, width: int) -> Any: ...

    @abstractmethod
    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        """Takes [units, patches, hidden size]. Returns [units * cells, width] for each plane."""

    def _load_start(self, loader: ModuleLoader, prefix: str) -> None:
        self._embed = loader.linear(self._vision.patch_embed.proj, f"{prefix}patch_embed.proj.")

    def _load_block(self, loader: ModuleLoader, prefix: str, index: int) -> None:
        loader.load(self._vision.blocks[index], f"{prefix}blocks.{index}.")

    def _load_end(self, loader: ModuleLoader, prefix: str) -> None:
        loader.load(self._vision.merger, f"{prefix}merger.")

    def _patchify(self, pixels: Tensor, patches: Patches) -> Tensor:
        """Returns normalised patches, each as (channel, time, y, x). An image repeats in time."""
        side, merge = self._config.patch_size, patches.merge
        clip = self._normalise(pixels).expand(-1, self._config.temporal_patch_size, -1, -1, -1)
        cut: Tensor = clip.unflatten(3, (-1, merge, side)).unflatten(2, (-1, merge, side))
        return cut.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(1, 4)

    def _full_attention(
        self, x: Tensor, patches: Patches, order: NDArray[np.int64]
    ) -> AttentionWindows:
        """2-D RoPE: half of a head's pairs rotate by the patch's row, and half by its column."""
        pairs = x.shape[-1] // self._config.num_heads // 2
        rope = getattr(self._config, "rope_parameters", None) or {}
        exponents = torch.arange(0, pairs, 2, dtype=torch.float32, device=x.device) / pairs
        coords = torch.from_numpy(np.stack(np.divmod(order, patches.width), axis=1)).to(x.device)
        angles = (coords.unsqueeze(2) * (1 / rope.get("rope_theta", 1e4) ** exponents)).flatten(1)
        return AttentionWindows(((1, len(order)),), angles.cos(), angles.sin())

    def _block(self, index: int, x: Tensor, windows: AttentionWindows) -> Tensor:
        block, device = self._vision.blocks[index], self._devices[index]
        x, windows = x.to(device), windows.to(device)
        qkv = block.attn.qkv(block.norm1(x)).unflatten(2, (3, self._config.num_heads, -1))
        queries, keys, values = qkv.unbind(2)
        x = x.add(block.attn.proj(self._attention(queries, keys, values, windows).flatten(2)))
        for part in x.split(_PATCHES_PER_MLP["cpu" if x.is_cpu else "gpu"], dim=1):
            part.add_(block.mlp(block.norm2(part)))
        return x
