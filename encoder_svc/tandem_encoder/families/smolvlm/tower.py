"""SmolVLM2's vision tower and connector."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.smolvlm.configuration_smolvlm import SmolVLMVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Ops
from tandem_encoder.families.common.attention import AttentionWindows, upload
from tandem_encoder.families.common.base import Devices
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.families.common.modules import ModuleLoader
from tandem_encoder.families.smolvlm.layout import SmolVLM


class _PatchEmbedding(nn.Module):
    """The patch convolution as a linear layer, which is three times as fast."""

    def __init__(self, linear: Callable[[Tensor], Tensor], side: int) -> None:
        super().__init__()
        self._linear, self._side = linear, side

    def forward(self, tiles: Tensor) -> Tensor:
        patches = tiles.unfold(2, self._side, self._side).unfold(3, self._side, self._side)
        rows: Tensor = self._linear(patches.permute(0, 2, 3, 1, 4, 5).flatten(3))
        return rows.permute(0, 3, 1, 2)


class Layer(nn.Module):
    """Transformers' encoder layer, fused into seven operations to reduce memory traffic."""

    def __init__(self, empty: Any, config: Any, loader: ModuleLoader, prefix: str) -> None:
        super().__init__()
        attention, self._mlp = empty.self_attn, empty.mlp
        self._attend, self._heads = loader.attention, config.num_attention_heads
        self._attention_norm = loader.layer_norm(empty.layer_norm1, f"{prefix}layer_norm1.")
        qkv = [f"{prefix}self_attn.{name}_proj." for name in "qkv"]
        self._qkv = loader.merged_linear(attention.q_proj, qkv)
        self._out = loader.linear(attention.out_proj, f"{prefix}self_attn.out_proj.")
        self._mlp_norm = loader.layer_norm(empty.layer_norm2, f"{prefix}layer_norm2.")
        fused = loader.fuse_gelu(config, self._mlp, "fc1", "activation_fn")
        loader.load(self._mlp, f"{prefix}mlp.", fused)

    def forward(self, x: Tensor, windows: AttentionWindows) -> Tensor:
        qkv = self._qkv(self._attention_norm(x)).unflatten(2, (3, self._heads, -1))
        queries, keys, values = qkv.unbind(2)
        x = self._out(self._attend(queries, keys, values, windows).flatten(2), x)
        hidden = self._mlp.activation_fn(self._mlp.fc1(self._mlp_norm(x)))
        out: Tensor = self._mlp.fc2(hidden, x)
        return out


class SmolVLMTower:
    def __init__(self, family: SmolVLM, weights: Weights, ops: Ops, devices: Devices) -> None:
        # Only the fields that the connector reads. transformers warns about the full config's ids.
        outer_config: Any = SimpleNamespace(
            scale_factor=family.config["scale_factor"],
            vision_config=SmolVLMVisionConfig.from_dict(family.config["vision_config"]),
            text_config=SimpleNamespace(hidden_size=family.width),
        )
        with torch.device("meta"):
            vision: Any = SmolVLMVisionTransformer(outer_config.vision_config)
            connector = SmolVLMConnector(outer_config)

        loader = ModuleLoader(weights, ops, devices)
        embeddings, prefix = vision.embeddings, "model.vision_model.embeddings."
        positions = deepcopy(embeddings)
        embed = loader.linear(embeddings.patch_embedding, f"{prefix}patch_embedding.")
        embeddings.patch_embedding = _PatchEmbedding(embed, embeddings.patch_size)
        loader.load(embeddings.position_embedding, f"{prefix}position_embedding.")
        # With zeros for the patches, transformers' module returns the position embeddings alone.
        positions.patch_embedding = _PatchEmbedding(_zeros, embeddings.patch_size)
        positions.position_embedding = embeddings.position_embedding
        layers = vision.encoder.layers
        for index in loader.place_layers(len(layers)):
            prefix = f"model.vision_model.encoder.layers.{index}."
            layers[index] = Layer(layers[index], vision.config, loader, prefix)
        loader.load(vision.post_layernorm, "model.vision_model.post_layernorm.")
        loader.load(connector, "model.connector.")

        self._vision, self._positions = vision, positions
        self._connector, self._devices = connector, loader.layer_devices
        self._normalise = loader.normaliser(family.normalisation)

    @torch.inference_mode()
    def __call__(self, units: Sequence[Tensor]) -> Sequence[Tensor]:
        tiles = self._normalise(torch.stack(list(units))).squeeze(1).permute(0, 3, 1, 2)
        x = _embed(self._vision.embeddings, tiles)
        rows: Tensor = self._connector(self._encode(x, AttentionWindows.full(x.shape[1])))
        return rows.unsqueeze(2).unbind()

    @torch.inference_mode()
    def run_chain(self, cells: Tensor, chain: Chain) -> Sequence[Tensor]:
        pixels = self._normalise(cells).permute(0, 3, 1, 2)
        side = chain.masks.shape[1] * cells.shape[2]
        table = _embed(self._positions, pixels.new_empty(1, 0, side, side))
        x = self._vision.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        x = x + table.index_select(1, upload(chain.places, x.device))
        x = self._encode(x, AttentionWindows.gathered(chain.gathers(1), x.device))
        frames = (x.index_select(1, at) for at in upload(chain.sources, x.device).unbind())
        return [self._connector(frame).transpose(0, 1) for frame in frames]

    def _encode(self, x: Tensor, windows: AttentionWindows) -> Tensor:
        for layer, device in zip(self._vision.encoder.layers, self._devices, strict=True):
            x = layer(x.to(device), windows)
        normed: Tensor = self._vision.post_layernorm(x)
        return normed


def _embed(embeddings: Any, tiles: Tensor) -> Tensor:
    side = tiles.shape[-1] // embeddings.patch_size
    unpadded = torch.ones(len(tiles), side, side, dtype=torch.bool, device=tiles.device)
    x: Tensor = embeddings(tiles, unpadded)
    return x


def _zeros(patches: Tensor) -> Tensor:
    return patches.new_zeros(*patches.shape[:-1], 1)
