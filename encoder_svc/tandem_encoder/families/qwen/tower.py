"""The Qwen-VL towers: plain in 2, with windows in 2.5, and with further planes in 3."""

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
from tandem_encoder.families.dynamic_resolution.tower import PairedTower, Patches


class Qwen2Tower(PairedTower):
    def _build(self, config: Json, width: int) -> Any:
        # Here alone, hidden_size is the width that comes out.
        settings = Qwen2VLVisionConfig.from_dict(config | {"hidden_size": width})
        return qwen2.Qwen2VisionTransformerPretrainedModel(settings)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        reach = self._reach(x, patches, patches.order)
        for index in range(self._config.depth):
            x = self._block(index, x, reach)
        return [self._vision.merger(x)]


class Qwen25Tower(PairedTower):
    def _build(self, config: Json, width: int) -> Any:
        settings = Qwen2_5_VLVisionConfig.from_dict(config | {"out_hidden_size": width})
        return qwen25.Qwen2_5_VisionTransformerPretrainedModel(settings)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        merge, config = patches.merge, self._config
        side = config.window_size // config.patch_size // merge  # In cells.
        rows, columns = np.indices((patches.height // merge, patches.width // merge)) // side
        window = (rows * patches.width + columns).ravel()
        # Windows at the edges are smaller. Those of one size go together, to be one batch.
        size = np.bincount(window)[window]
        cells = np.lexsort((window, size))
        sizes, counts = (each.tolist() for each in np.unique(size, return_counts=True))
        windows = tuple((n // s, s * merge**2) for s, n in zip(sizes, counts, strict=True))

        whole = self._reach(x, patches, patches.order.reshape(len(cells), -1)[cells].ravel())
        windowed = replace(whole, windows=windows)
        x = _reordered(x.unflatten(1, (len(cells), -1)), cells).flatten(1, 2)
        for index in range(config.depth):
            x = self._block(index, x, whole if index in config.fullatt_block_indexes else windowed)
        merged = self._vision.merger(x).unflatten(0, (len(x), -1))
        return [_reordered(merged, cells.argsort()).flatten(0, 1)]


class Qwen3Tower(PairedTower):
    def _build(self, config: Json, width: int) -> Any:
        settings = Qwen3VLVisionConfig.from_dict(config | {"out_hidden_size": width})
        return qwen3.Qwen3VLVisionModel(settings)

    def _load_start(self, loader: ModuleLoader, prefix: str) -> None:
        super()._load_start(loader, prefix)
        loader.load(self._vision.pos_embed, f"{prefix}pos_embed.")

    def _load_block(self, loader: ModuleLoader, prefix: str, index: int) -> None:
        block, tapped = self._vision.blocks[index], self._config.deepstack_visual_indexes
        fused = loader.fusing(self._config, block, "mlp.linear_fc1", "mlp.act_fn")
        loader.load(block, f"{prefix}blocks.{index}.", fused)
        if index in tapped:
            name = f"deepstack_merger_list.{tapped.index(index)}"
            loader.load(self._vision.get_submodule(name), f"{prefix}{name}.")

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        vision = self._vision
        tapped = self._config.deepstack_visual_indexes
        mergers = dict(zip(tapped, vision.deepstack_merger_list, strict=True))
        x = x + patches.sample(vision.pos_embed.weight, "bilinear", align_corners=True)
        reach, deepstack = self._reach(x, patches, patches.order), []
        for index in range(self._config.depth):
            x = self._block(index, x, reach)
            if index in mergers:
                deepstack.append(mergers[index](x))
        return [vision.merger(x), *deepstack]


def _reordered(x: Tensor, order: np.ndarray) -> Tensor:
    return x.index_select(1, torch.from_numpy(order).to(x.device))
