"""Runs the blocks of a Qwen or GLM tower, over patches that are grouped by cell.

The layers come from transformers. The loop over them is ours, so that one attention kernel gets
the rotary embedding and the windows, and so that no shape has to be read back from a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Ops
from tandem_core.model.checkpoint import Json
from tandem_encoder.families.common.attention import AttentionWindows, Gathers, concatenate, upload
from tandem_encoder.families.common.base import Devices
from tandem_encoder.families.common.chain import Chain, Indices
from tandem_encoder.families.common.modules import FusedOps, ModuleLoader, prefix_of
from tandem_encoder.families.dynamic_resolution.layout import DynamicResolutionFamily
from tandem_encoder.families.dynamic_resolution.patches import Patches

# The MLP runs on this many patches at a time, which bounds the memory of its activations.
_PATCHES_PER_MLP = {"cpu": 512, "gpu": 16384}


class DynamicResolutionTower(ABC):
    def __init__(
        self, family: DynamicResolutionFamily, weights: Weights, ops: Ops, devices: Devices
    ) -> None:
        config = {k: v for k, v in family.vision_config.items() if k != "model_type"}
        with torch.device("meta"):
            vision = self._build(config, family.width)
        self._vision, self._config = vision, vision.config
        self._is_fused = isinstance(ops, FusedOps)
        loader = ModuleLoader(weights, ops, devices)
        prefix = prefix_of(weights, ("model.visual.", "visual."), "patch_embed.proj.weight")
        self._load_start(loader, prefix)
        for index in loader.place_layers(len(vision.blocks)):
            self._load_block(loader, prefix, index)
        self._load_end(loader, prefix)
        self._attention, self._devices = loader.attention, loader.layer_devices
        self._normalise = loader.normaliser(family.normalisation)

    @torch.inference_mode()
    def __call__(self, units: Sequence[Tensor]) -> Sequence[Tensor]:
        side, merge = self._config.patch_size, self._config.spatial_merge_size
        grids = tuple((unit.shape[1] // side, unit.shape[2] // side) for unit in units)
        patches = Patches(grids, merge)
        rows = self._rows(units, patches)
        return rows.split_with_sizes([count // merge**2 for count in patches.counts])

    @torch.inference_mode()
    def run_chain(self, cells: Tensor, chain: Chain) -> Iterator[Tensor]:
        (_, height, width), merge = chain.masks.shape, self._config.spatial_merge_size
        rows = self._rows([cells], Patches(((height * merge, width * merge),), merge, chain))
        # One at a time, because all the frames can take far more memory than the cells that ran.
        for at in upload(chain.sources, rows.device).unbind():
            yield rows.index_select(0, at)

    def _rows(self, units: Sequence[Tensor], patches: Patches) -> Tensor:
        # No variable holds the embedded patches, so their memory is freed after the first block.
        planes = self._encode(self._embed(self._patchify(units)), patches)
        return torch.stack([plane.to(planes[0].device) for plane in planes], dim=1)

    @abstractmethod
    def _build(self, config: Json, width: int) -> Any: ...

    @abstractmethod
    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        """Takes [1, patches, hidden size]. Returns [cells, width] for each plane."""

    def _load_start(self, loader: ModuleLoader, prefix: str) -> None:
        self._embed = loader.linear(self._vision.patch_embed.proj, f"{prefix}patch_embed.proj.")

    def _load_block(self, loader: ModuleLoader, prefix: str, index: int) -> None:
        blocks, prefix = self._vision.blocks, f"{prefix}blocks.{index}."
        if self._is_fused:
            # It imports Triton, which a CPU does not need.
            from tandem_encoder.families.dynamic_resolution.fused_block import FusedBlock

            blocks[index] = FusedBlock(blocks[index], self._config, loader, prefix)
        else:
            loader.load(blocks[index], prefix, self._fuse_gelu(loader, blocks[index]))

    def _fuse_gelu(self, loader: ModuleLoader, block: Any) -> set[str]:
        return set()

    def _load_end(self, loader: ModuleLoader, prefix: str) -> None:
        loader.load(self._vision.merger, f"{prefix}merger.")

    def _patchify(self, units: Sequence[Tensor]) -> Tensor:
        """Returns normalised patches, each as (channel, time, y, x). An image repeats in time."""
        side, merge = self._config.patch_size, self._config.spatial_merge_size
        counts = [unit.shape[1] * unit.shape[2] // side**2 for unit in units]
        cells = -1, merge, side
        # One pass over all units, because on a GPU each op costs the host a launch.
        pixels = self._normalise(concatenate([unit.reshape(-1, 3) for unit in units], dim=0))
        clips = pixels.split_with_sizes([unit.numel() // 3 for unit in units])
        out = pixels.new_empty(sum(counts), 3, self._config.temporal_patch_size, side, side)
        for unit, clip, target in zip(units, clips, out.split_with_sizes(counts), strict=True):
            cut = clip.view(unit.shape).unflatten(2, cells).unflatten(1, cells)
            by_cell = cut.permute(1, 4, 2, 5, 7, 0, 3, 6)
            target.unflatten(0, by_cell.shape[:4]).copy_(by_cell)
        return out.flatten(1)[None]

    def _full_attention(
        self, x: Tensor, patches: Patches, coordinates: Indices
    ) -> AttentionWindows:
        """2-D RoPE: half of a head's pairs rotate by the patch's row, and half by its column."""
        pairs = x.shape[-1] // self._config.num_heads // 2
        rope = getattr(self._config, "rope_parameters", None) or {}
        exponents = torch.arange(0, pairs, 2, dtype=torch.float32, device=x.device) / pairs
        coords = upload(coordinates, x.device)
        angles = (coords.unsqueeze(2) * (1 / rope.get("rope_theta", 1e4) ** exponents)).flatten(1)
        if patches.chain:
            gathers = Gathers(patches.chain.gathers(patches.merge**2), x.device)
            return AttentionWindows((), angles.cos(), angles.sin(), gathers)
        return AttentionWindows(patches.whole_pictures, angles.cos(), angles.sin())

    def _block(self, index: int, x: Tensor, windows: AttentionWindows) -> Tensor:
        block, device = self._vision.blocks[index], self._devices[index]
        x, windows = x.to(device), windows.to(device)
        if self._is_fused:
            block(x[0], windows)
            return x
        qkv = block.attn.qkv(block.norm1(x)).unflatten(2, (3, self._config.num_heads, -1))
        queries, keys, values = qkv.unbind(2)
        x = x.add(block.attn.proj(self._attention(queries, keys, values, windows).flatten(2)))
        for part in x.split(_PATCHES_PER_MLP["cpu" if x.is_cpu else "gpu"], dim=1):
            part.add_(block.mlp(block.norm2(part)))
        return x
