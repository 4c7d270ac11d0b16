"""SmolVLM2's vision tower and connector."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.smolvlm.configuration_smolvlm import SmolVLMVisionConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

from tandem_compute.ops import Activation, Ops
from tandem_compute.weights import Weights, with_progress
from tandem_core.checkpoint import Json
from tandem_encoder.families.modules import ModuleLoader
from tandem_encoder.views import Pixels


class SmolVLMTower:
    def __init__(self, config: Json, processor: Json, weights: Weights, ops: Ops) -> None:
        # Only what the connector reads: the rest holds token ids that transformers warns about.
        joint: Any = SimpleNamespace(
            scale_factor=config["scale_factor"],
            vision_config=SmolVLMVisionConfig.from_dict(config["vision_config"]),
            text_config=SimpleNamespace(hidden_size=config["text_config"]["hidden_size"]),
        )
        with torch.device("meta"):
            vision = SmolVLMVisionTransformer(joint.vision_config)
            connector = SmolVLMConnector(joint)

        loader = ModuleLoader(weights, ops)
        loader.use_fast_attention(vision.config)
        for index in with_progress(range(len(vision.encoder.layers)), "tower layers"):
            layer = vision.encoder.layers[index]
            fuses = loader.uses_kernels and vision.config.hidden_act == "gelu_pytorch_tanh"
            if fuses:
                layer.set_submodule("mlp.activation_fn", nn.Identity())
            fused = {"mlp.fc1": Activation.GELU_TANH} if fuses else {}
            loader.load(layer, f"model.vision_model.encoder.layers.{index}.", fused)
        loader.load(vision.embeddings, "model.vision_model.embeddings.")
        loader.load(vision.post_layernorm, "model.vision_model.post_layernorm.")
        loader.load(connector, "model.connector.")

        self._vision, self._connector = vision.eval(), connector.eval()
        self._dtype = loader.activation_dtype
        self._mean = torch.tensor(processor["image_mean"])
        self._std = torch.tensor(processor["image_std"])

    @torch.inference_mode()
    def __call__(self, pixels: Pixels) -> Tensor:
        normalised = (torch.tensor(pixels) / 255 - self._mean) / self._std
        features = self._vision(normalised.permute(0, 3, 1, 2).to(self._dtype)).last_hidden_state
        rows: Tensor = self._connector(features)
        return rows.transpose(0, 1)
