"""InternVL's settings. The original and the -hf format have different names and defaults."""

from dataclasses import dataclass
from typing import Self

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_encoder.families.common.processor import image_settings, warn_of_defaults

IMAGE_TOKEN, _VIDEO_TOKEN = "<IMG_CONTEXT>", "<video>"

# The original format's defaults, which are those of InternViT-6B.
_ORIGINAL_VISION = {
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "image_size": 224,
    "patch_size": 14,
    "hidden_act": "gelu",
    "norm_type": "rms_norm",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class InternVLSettings:
    is_original: bool
    vision: Json  # The vision config, with transformers' names.
    tile: int
    min_tiles: int
    max_tiles: int
    has_thumbnail: bool
    layer: int  # Which hidden state to use: 0 is the tower's input, and -1 is its output.
    merge: int  # Pixel shuffle merges a square of merge x merge patches into one token.
    is_transposed: bool  # True if a tile's tokens are in column-major order.
    projector_activation: str
    placeholder: int
    markers: dict[str, str]  # What the chat template writes for a kind of media.

    @property
    def patch(self) -> int:
        return _side(self.vision.get("patch_size", 14))

    @property
    def rows(self) -> int:
        return (self.tile // self.patch // self.merge) ** 2

    @classmethod
    def from_original(cls, checkpoint: Checkpoint) -> Self:
        config, given = checkpoint.config, checkpoint.config["vision_config"]
        vision = {name: given.get(name, default) for name, default in _ORIGINAL_VISION.items()}
        vision["attention_bias"] = given.get("qkv_bias", False)
        vision["use_qk_norm"] = given.get("qk_normalization", True)
        is_tiled = config.get("dynamic_image_size", False)
        if (placeholder := _added_token_id(checkpoint, IMAGE_TOKEN)) is None:
            raise StartupError(
                f"The model's tokenizer has no {IMAGE_TOKEN}: it is in none of added_tokens.json, "
                "tokenizer_config.json and tokenizer.json."
            )
        return cls(
            is_original=True,
            vision=vision,
            tile=config.get("force_image_size") or _side(vision["image_size"]),
            min_tiles=config.get("min_dynamic_patch", 1) if is_tiled else 1,
            max_tiles=config.get("max_dynamic_patch", 6) if is_tiled else 1,
            has_thumbnail=config.get("use_thumbnail", False),
            layer=config.get("select_layer", -1),
            merge=round(1 / config.get("downsample_ratio", 0.5)),
            is_transposed=config.get("ps_version", "v1") == "v1",
            projector_activation="gelu",
            placeholder=placeholder,
            markers={},
        )

    @classmethod
    def from_hf(cls, checkpoint: Checkpoint) -> Self:
        config, processor = checkpoint.config, image_settings(checkpoint)
        layer = config.get("vision_feature_layer", -1)
        strategy = config.get("vision_feature_select_strategy", "default")
        if not isinstance(layer, int) or strategy != "default":
            raise StartupError(
                f"The model has vision_feature_layer {layer} and vision_feature_select_strategy "
                f'"{strategy}". Only one layer and "default" are supported.'
            )
        if not processor:
            warn_of_defaults("1 to 12 tiles for an image, with ImageNet's mean and std")
        markers = {"image": IMAGE_TOKEN}
        # The marker must be a special token. Otherwise a user's text could be mistaken for it.
        if _added_token_id(checkpoint, _VIDEO_TOKEN) is not None:
            markers["video"] = _VIDEO_TOKEN
        return cls(
            is_original=False,
            vision=config["vision_config"],
            tile=_side(config["vision_config"].get("image_size", 448)),
            min_tiles=processor.get("min_patches", 1),
            max_tiles=processor.get("max_patches", 12),
            has_thumbnail=True,
            layer=layer,
            merge=round(1 / config.get("downsample_ratio", 0.5)),
            is_transposed=False,
            projector_activation=config.get("projector_hidden_act", "gelu"),
            placeholder=config.get("image_token_id") or config.get("image_token_index", 151667),
            markers=markers,
        )


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _added_token_id(checkpoint: Checkpoint, token: str) -> int | None:
    by_text = checkpoint.json("added_tokens.json")
    if token in by_text:
        return int(by_text[token])
    by_id = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
    for token_id, added in by_id.items():
        if added["content"] == token:
            return int(token_id)
    for added in checkpoint.json("tokenizer.json").get("added_tokens", []):
        if added["content"] == token:
            return int(added["id"])
    return None
