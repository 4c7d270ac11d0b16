"""InternViT and its projector. Both checkpoint formats load into transformers' modules."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.internvl.configuration_internvl import InternVLVisionConfig
from transformers.models.internvl.modeling_internvl import (
    InternVLMultiModalProjector,
    InternVLVisionModel,
)

from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Ops
from tandem_core.errors import StartupError
from tandem_encoder.families.common.attention import AttentionWindows, upload
from tandem_encoder.families.common.base import Devices
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.families.common.modules import ModuleLoader, prefix_of
from tandem_encoder.families.internvl.layout import InternVL

_ORIGINAL_NAMES = {
    "vision_tower.": "vision_model.",
    ".cls_token": ".class_embedding",
    ".position_embeddings": ".position_embedding",
    ".patch_embeddings.projection.": ".patch_embedding.",
    ".layer.": ".layers.",
    ".attention.": ".attn.",
    ".projection_layer.": ".proj.",
    ".q_proj.": ".qkv.",
    ".k_proj.": ".qkv.",
    ".v_proj.": ".qkv.",
    ".lambda_": ".ls",
    ".layernorm_before.": ".norm1.",
    ".layernorm_after.": ".norm2.",
    "multi_modal_projector.layer_norm.": "mlp1.0.",
    "multi_modal_projector.linear_1.": "mlp1.1.",
    "multi_modal_projector.linear_2.": "mlp1.3.",
}


class InternVLTower:
    def __init__(self, family: InternVL, weights: Weights, ops: Ops, devices: Devices) -> None:
        settings = family.settings
        config = InternVLVisionConfig.from_dict(dict(settings.vision))
        # Only the fields that the projector reads.
        outer_config: Any = SimpleNamespace(
            vision_config=config,
            text_config=SimpleNamespace(hidden_size=family.width),
            downsample_ratio=1 / settings.merge,
            projector_hidden_act=settings.projector_activation,
        )
        with torch.device("meta"):
            vision = InternVLVisionModel(config)
            projector = InternVLMultiModalProjector(outer_config)
        layers = list(vision.encoder.layer)
        if not -len(layers) - 1 <= settings.layer <= len(layers):
            raise StartupError(
                f"The model's config selects layer {settings.layer} of a tower of {len(layers)}."
            )
        self._layers: list[Any] = layers[: settings.layer % (len(layers) + 1)]
        self._final_norm = vision.layernorm if settings.layer == -1 else nn.Identity()

        read = _OriginalWeights(weights).read if settings.is_original else None
        loader = ModuleLoader(weights, ops, devices, read)
        loader.use_our_attention(vision.config)
        root = prefix_of(weights, ("", "model."), "vision_tower.embeddings.cls_token")
        prefix = f"{root}vision_tower."
        loader.load(vision.embeddings, f"{prefix}embeddings.")
        for index in loader.place_layers(len(self._layers)):
            loader.load(layers[index], f"{prefix}encoder.layer.{index}.")
        loader.load(self._final_norm, f"{prefix}layernorm.")
        loader.load(projector, f"{root}multi_modal_projector.")
        unused = [f"encoder.layer.{index}" for index in range(len(self._layers), len(layers))]
        if settings.layer != -1:
            unused.append("layernorm")
        for module in unused:
            for name in vision.get_submodule(module).state_dict(prefix=f"{prefix}{module}."):
                weights.ignore(_original_name(name) if settings.is_original else name)

        self._embeddings, self._projector, self._settings = vision.embeddings, projector, settings
        self._normalise = loader.normaliser(family.normalisation)
        self._devices = loader.layer_devices

    @torch.inference_mode()
    def __call__(self, units: Sequence[Tensor]) -> Sequence[Tensor]:
        pixels = torch.stack(list(units))
        x = self._embeddings(self._normalise(pixels).squeeze(1).permute(0, 3, 1, 2))
        for layer, device in zip(self._layers, self._devices, strict=True):
            x = layer(x.to(device))
        return self._project(self._final_norm(x)[:, 1:])

    @torch.inference_mode()
    def run_chain(self, cells: Tensor, chain: Chain) -> Sequence[Tensor]:
        x, sources = self._embed_chain(cells, chain), chain.sources
        # Each frame has its own class token, which always runs. They follow the patches.
        class_tokens = np.arange(len(chain.places), x.shape[1])
        gathers = (
            (np.r_[token, keys[mask.ravel()]][None], np.r_[token, keys][None])
            for token, keys, mask in zip(class_tokens, sources, chain.masks, strict=True)
        )
        windows = AttentionWindows.gathered(gathers, x.device)
        for layer, device in zip(self._layers, self._devices, strict=True):
            # This is transformers' layer, whose `forward` cannot pass the windows on.
            x = x.to(device)
            x = x + layer.lambda_1 * layer.attention(layer.layernorm_before(x), windows=windows)[0]
            x = x + layer.lambda_2 * layer.mlp(layer.layernorm_after(x))
        x = self._final_norm(x)
        frames = (x.index_select(1, at) for at in upload(sources, x.device).unbind())
        return [rows for frame in frames for rows in self._project(frame)]

    def _embed_chain(self, cells: Tensor, chain: Chain) -> Tensor:
        embeddings, (frames, side, _) = self._embeddings, chain.masks.shape
        pixels = self._normalise(cells).permute(0, 3, 1, 2)
        patches = embeddings.patch_embeddings.projection(pixels).flatten(2).transpose(1, 2)
        x = torch.cat([patches, embeddings.cls_token.expand(1, frames, -1)], dim=1)
        if embeddings.position_embeddings is None:
            return x
        tile, shaped = self._settings.tile, x.new_empty(0, 1 + side**2, x.shape[2])
        table: Tensor = embeddings.interpolate_pos_encoding(shaped, tile, tile)
        return x + table.index_select(1, upload(np.pad(chain.places + 1, (0, frames)), x.device))

    def _project(self, patches: Tensor) -> Sequence[Tensor]:
        side, merge = round(self._settings.rows**0.5), self._settings.merge
        squares = patches.unflatten(1, (side, merge, side, merge)).transpose(2, 3).flatten(3)
        if self._settings.is_transposed:
            squares = squares.transpose(1, 2)
        rows: Tensor = self._projector(squares.flatten(1, 2))
        return rows.unsqueeze(2).unbind()


class _OriginalWeights:
    """Reads the original format by transformers' names, and splits its fused qkv tensors."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._thirds: dict[str, dict[str, Tensor]] = {}

    def read(self, name: str, *shape: int) -> Tensor:
        stored = _original_name(name)
        if ".qkv." not in stored:
            return self._weights.read(stored, *shape)
        if stored not in self._thirds:
            fused = self._weights.read(stored, 3 * shape[0], *shape[1:])
            thirds = zip(("q_proj", "k_proj", "v_proj"), fused.chunk(3), strict=True)
            self._thirds[stored] = dict(thirds)
        return self._thirds[stored].pop(name.split(".")[-2])


def _original_name(name: str) -> str:
    for converted, original in _ORIGINAL_NAMES.items():
        name = name.replace(converted, original)
    return name
