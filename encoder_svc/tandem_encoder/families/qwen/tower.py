"""The Qwen-VL towers. Qwen2.5-VL adds window attention, and Qwen3-VL adds DeepStack."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen25
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig

from tandem_core.model.checkpoint import Json
from tandem_encoder.families.common.attention import AttentionWindows, Gathers, upload
from tandem_encoder.families.common.chain import patches_of
from tandem_encoder.families.common.modules import ModuleLoader
from tandem_encoder.families.dynamic_resolution.patches import Patches
from tandem_encoder.families.dynamic_resolution.tower import DynamicResolutionTower


class Qwen2Tower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        # In this config, unlike the later ones, hidden_size is the output width.
        settings = Qwen2VLVisionConfig.from_dict(config | {"hidden_size": width})
        return qwen2.Qwen2VisionTransformerPretrainedModel(settings)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        windows = self._full_attention(x, patches, patches.coordinates)
        for index in range(self._config.depth):
            x = self._block(index, x, windows)
        return [self._vision.merger(x)]


class Qwen25Tower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        settings = Qwen2_5_VLVisionConfig.from_dict(config | {"out_hidden_size": width})
        return qwen25.Qwen2_5_VisionTransformerPretrainedModel(settings)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        config, per_cell = self._config, patches.merge**2
        side = config.window_size // config.patch_size // patches.merge
        if patches.chain:  # Its windows gather their patches, which can stay in any order.
            whole = self._full_attention(x, patches, patches.coordinates)
            gathers = Gathers(patches.chain.gathers(per_cell, side), x.device)
            return [self._blocks_and_merger(x, whole, replace(whole, gathers=gathers))]
        cells, runs = patches.in_windows(side)
        order = patches_of(cells, per_cell)
        whole = self._full_attention(x, patches, patches.coordinates[order])
        x = x.index_select(1, upload(order, x.device))
        rows = self._blocks_and_merger(x, whole, replace(whole, runs=runs))
        return [rows.index_select(0, upload(cells.argsort(), rows.device))]

    def _blocks_and_merger(
        self, x: Tensor, whole: AttentionWindows, windowed: AttentionWindows
    ) -> Tensor:
        config = self._config
        for index in range(config.depth):
            x = self._block(index, x, whole if index in config.fullatt_block_indexes else windowed)
        rows: Tensor = self._vision.merger(x)
        return rows


class Qwen3Tower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        settings = Qwen3VLVisionConfig.from_dict(config | {"out_hidden_size": width})
        return qwen3.Qwen3VLVisionModel(settings)

    def _load_start(self, loader: ModuleLoader, prefix: str) -> None:
        super()._load_start(loader, prefix)
        loader.load(self._vision.pos_embed, f"{prefix}pos_embed.")

    def _load_block(self, loader: ModuleLoader, prefix: str, index: int) -> None:
        super()._load_block(loader, prefix, index)
        deepstack_layers = self._config.deepstack_visual_indexes
        if index in deepstack_layers:
            name = f"deepstack_merger_list.{deepstack_layers.index(index)}"
            loader.load(self._vision.get_submodule(name), f"{prefix}{name}.")

    def _fuse_gelu(self, loader: ModuleLoader, block: Any) -> set[str]:
        return loader.fuse_gelu(self._config, block, "mlp.linear_fc1", "mlp.act_fn")

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        vision = self._vision
        deepstack_layers = self._config.deepstack_visual_indexes
        mergers = dict(zip(deepstack_layers, vision.deepstack_merger_list, strict=True))
        x = x + patches.interpolate(vision.pos_embed.weight, "bilinear", align_corners=True)
        windows, deepstack = self._full_attention(x, patches, patches.coordinates), []
        for index in range(self._config.depth):
            x = self._block(index, x, windows)
            if index in mergers:
                deepstack.append(mergers[index](x))
        return [vision.merger(x), *deepstack]


class Qwen35Tower(Qwen3Tower):
    """Qwen3-VL's tower without DeepStack, whatever the config lists."""

    def _build(self, config: Json, width: int) -> Any:
        return super()._build(config | {"deepstack_visual_indexes": []}, width)
