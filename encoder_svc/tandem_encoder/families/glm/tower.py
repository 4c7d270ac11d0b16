"""The vision tower of GLM-4.1V and GLM-4.5V."""

from typing import Any

from torch import Tensor
from transformers.models.glm4v.configuration_glm4v import Glm4vVisionConfig
from transformers.models.glm4v.modeling_glm4v import Glm4vVisionModel

from tandem_core.model.checkpoint import Json
from tandem_encoder.families.common.modules import ModuleLoader
from tandem_encoder.families.dynamic_resolution.patches import Patches
from tandem_encoder.families.dynamic_resolution.tower import DynamicResolutionTower


class GLMTower(DynamicResolutionTower):
    def _build(self, config: Json, width: int) -> Any:
        return Glm4vVisionModel(Glm4vVisionConfig.from_dict(config | {"out_hidden_size": width}))

    def _load_start(self, loader: ModuleLoader, prefix: str) -> None:
        super()._load_start(loader, prefix)
        loader.load(self._vision.post_conv_layernorm, f"{prefix}post_conv_layernorm.")
        loader.load(self._vision.embeddings, f"{prefix}embeddings.")

    def _load_end(self, loader: ModuleLoader, prefix: str) -> None:
        loader.load(self._vision.post_layernorm, f"{prefix}post_layernorm.")
        self._downsample = loader.linear(self._vision.downsample, f"{prefix}downsample.")
        super()._load_end(loader, prefix)

    def _encode(self, x: Tensor, patches: Patches) -> list[Tensor]:
        vision = self._vision
        table = vision.embeddings.position_embedding.weight
        x = vision.post_conv_layernorm(x)
        x = x + patches.interpolate(table, "bicubic", align_corners=False)
        windows = self._full_attention(x, patches, patches.coordinates)
        for index in range(self._config.depth):
            x = self._block(index, x, windows)
        cells = vision.post_layernorm(x).view(-1, patches.merge**2, x.shape[-1])
        return [vision.merger(self._downsample(cells.transpose(1, 2).flatten(1)))]
