"""The Qwen-VL towers. Qwen2.5-VL adds window attention, and Qwen3-VL adds DeepStack."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen25
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig

from tandem_core.model.checkpoint import Json
from tandem_encoder.families.common.modules import ModuleLoader
from tandem_encoder.families.dynamic_resolution.tower import DynamicResolutionTower, Patches


class Qwen2Tower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        # In this config, unlike the later ones, hidden_size is the output width.
        settings = Qwen2VLVisionConfig.from_dict(config | {"hidden_size": width})
        return qwen2.Qwen2VisionTransformerPretrainedModel(settings)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        windows = self._full_attention(x, patches, patches.order)
        for index in range(self._config.depth):
            x = self._block(index, x, windows)
        return [self._vision.merger(x)]


class Qwen25Tower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        settings = Qwen2_5_VLVisionConfig.from_dict(config | {"out_hidden_size": width})
        return qwen25.Qwen2_5_VisionTransformerPretrainedModel(settings)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        merge, config = patches.merge, self._config
        side = config.window_size // config.patch_size // merge  # In cells.
        rows, columns = np.indices((patches.height // merge, patches.width // merge)) // side
        window = (rows * patches.width + columns).ravel()
        # Windows at the edges are smaller. Sort cells by window size, so each size is one batch.
        size = np.bincount(window)[window]
        cells = np.lexsort((window, size))
        sizes, counts = (each.tolist() for each in np.unique(size, return_counts=True))
        runs = tuple((n // s, s * merge**2) for s, n in zip(sizes, counts, strict=True))

        order = patches.order.reshape(len(cells), -1)[cells].ravel()
        whole = self._full_attention(x, patches, order)
        windowed = replace(whole, runs=runs)
        x = _reordered(x.unflatten(1, (len(cells), -1)), cells).flatten(1, 2)
        for index in range(config.depth):
            x = self._block(index, x, whole if index in config.fullatt_block_indexes else windowed)
        merged = self._vision.merger(x).unflatten(0, (len(x), -1))
        return [_reordered(merged, cells.argsort()).flatten(0, 1)]


class Qwen3Tower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        settings = Qwen3VLVisionConfig.from_dict(config | {"out_hidden_size": width})
        return qwen3.Qwen3VLVisionModel(settings)

    def _load_start(self, loader: ModuleLoader, prefix: str) -> None:
        super()._load_start(loader, prefix)
        loader.load(self._vision.pos_embed, f"{prefix}pos_embed.")

    def _load_block(self, loader: ModuleLoader, prefix: str, index: int) -> None:
        block, deepstack_layers = self._vision.blocks[index], self._config.deepstack_visual_indexes
        fused = loader.fuse_gelu(self._config, block, "mlp.linear_fc1", "mlp.act_fn")
        loader.load(block, f"{prefix}blocks.{index}.", fused)
        if index in deepstack_layers:
            name = f"deepstack_merger_list.{deepstack_layers.index(index)}"
            loader.load(self._vision.get_submodule(name), f"{prefix}{name}.")

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        vision = self._vision
        deepstack_layers = self._config.deepstack_visual_indexes
        mergers = dict(zip(deepstack_layers, vision.deepstack_merger_list, strict=True))
        x = x + patches.interpolate(vision.pos_embed.weight, "bilinear", align_corners=True)
        windows, deepstack = self._full_attention(x, patches, patches.order), []
        for index in range(self._config.depth):
            x = self._block(index, x, windows)
            if index in mergers:
                deepstack.append(mergers[index](x))
        return [vision.merger(x), *deepstack]


def _reordered(x: Tensor, order: np.ndarray) -> Tensor:
    return x.index_select(1, torch.from_numpy(order).to(x.device))
