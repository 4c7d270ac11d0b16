"""Converts InternVL's original format, in memory, to the -hf format that transformers loads."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from tandem.verify.media import Clip
from tandem.verify.processors import Inputs, Turn, internvl_tiles
from tandem_compute.matrices import Matrix
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json

MODEL_TYPE = "internvl_chat"

_PLACEHOLDER = "<IMG_CONTEXT>"
_IMAGENET: Json = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_TENSOR_RENAMES = {
    r"^vision_model\.embeddings\.class_embedding": "vision_tower.embeddings.cls_token",
    r"\.position_embedding$": ".position_embeddings",
    r"\.patch_embedding\.": ".patch_embeddings.projection.",
    r"^vision_model\.encoder\.layers": "vision_tower.encoder.layer",
    r"^vision_model": "vision_tower",
    r"\.attention\.wqkv": ".self_attn.qkv",
    r"\.attention\.wo": ".self_attn.o_proj",
    r"\.attn\.proj": ".attention.projection_layer",
    r"\.attn\.": ".attention.",
    r"\.ls(\d)$": r".lambda_\1",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"^mlp1\.0": "multi_modal_projector.layer_norm",
    r"^mlp1\.1": "multi_modal_projector.linear_1",
    r"^mlp1\.3": "multi_modal_projector.linear_2",
    r"\.tok_embeddings": ".embed_tokens",
    r"^language_model\.output": "language_model.lm_head",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"\.attention_norm": ".input_layernorm",
    r"\.ffn_norm": ".post_attention_layernorm",
}
_UNCHANGED_VISION_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "image_size",
    "patch_size",
    "hidden_act",
    "layer_norm_eps",
)


def config_of(checkpoint: Checkpoint) -> Any:
    config, tower = checkpoint.config, checkpoint.config["vision_config"]
    if config.get("ps_version", "v1") != "v2" or not config.get("use_thumbnail"):
        raise StartupError(
            "transformers supports only InternVL models with ps_version v2 and "
            "use_thumbnail, so there is nothing to compare this one with."
        )
    text = {name: value for name, value in config["llm_config"].items() if name != "auto_map"}
    if text["model_type"] == "internlm2":
        text |= {"model_type": "llama", "attention_bias": text.get("bias", True)}
    return transformers.InternVLConfig(
        text_config=text,
        vision_config={
            **{name: tower[name] for name in _UNCHANGED_VISION_SETTINGS},
            "norm_type": tower.get("norm_type", "rms_norm"),
            "attention_bias": tower["qkv_bias"],
            "use_qk_norm": tower["qk_normalization"],
            "use_mean_pooling": True,  # With this, transformers skips the final norm.
        },
        image_token_id=_placeholder_id(checkpoint),
        downsample_ratio=config["downsample_ratio"],
        vision_feature_layer=config.get("select_layer", -1),
        tie_word_embeddings=text.get("tie_word_embeddings", False),
    )


def convert_tensors(tensors: dict[str, Matrix], config: Any) -> dict[str, Matrix]:
    converted: dict[str, Matrix] = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _TENSOR_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if ".qkv." not in name:
            converted[name] = tensor
            continue
        rows = torch.arange(tensor.shape[0])
        parts = rows.chunk(3) if "vision" in name else _by_kv_head(rows, config.text_config)
        for part, own_rows in zip("qkv", parts, strict=True):
            converted[name.replace("qkv", f"{part}_proj")] = tensor[own_rows]
    return converted


def _by_kv_head(rows: torch.Tensor, text: Any) -> tuple[torch.Tensor, ...]:
    """Splits InternLM2's fused rows. For each KV head, it stores queries, keys, then values."""
    heads = rows.view(text.num_key_value_heads, -1, text.hidden_size // text.num_attention_heads)
    return heads[:, :-2].flatten(), heads[:, -2].flatten(), heads[:, -1].flatten()


class Processor:
    """Takes the text tokens from the server, because transformers lacks the prompt format."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, tower = checkpoint.config, checkpoint.config["vision_config"]
        side = config.get("force_image_size") or tower["image_size"]
        self._rows_per_tile = int(side // tower["patch_size"] * config["downsample_ratio"]) ** 2
        self._placeholder = _placeholder_id(checkpoint)
        is_tiled = config.get("dynamic_image_size")
        self._images = transformers.GotOcr2ImageProcessorPil(
            size={"height": side, "width": side},
            min_patches=config.get("min_dynamic_patch", 1) if is_tiled else 1,
            max_patches=config.get("max_dynamic_patch", 6) if is_tiled else 1,
            **_IMAGENET,
        )

    def __call__(self, turns: Sequence[Turn], served_ids: Sequence[int], **options: Any) -> Inputs:
        """Resizes each run of placeholders to match the tiles that transformers computes."""
        media = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
        tiles = [internvl_tiles(self._images, item, **options) for item in media]
        runs = []
        for item, item_tiles in zip(media, tiles, strict=True):
            if isinstance(item, Clip):  # Each frame is one tile, and has its own run.
                runs += [self._rows_per_tile] * len(item_tiles)
            else:
                runs.append(self._rows_per_tile * len(item_tiles))
        lengths = iter(runs)
        token_ids: list[int] = []
        for token, same in itertools.groupby(served_ids):
            token_ids += [token] * next(lengths, 0) if token == self._placeholder else same
        token_ids += [self._placeholder] * sum(lengths)
        pixels = {"pixel_values": torch.cat(tiles)} if tiles else {}
        return {"input_ids": torch.tensor([token_ids]), **pixels}


def _placeholder_id(checkpoint: Checkpoint) -> int:
    listed: Json = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
    ids = {token["content"]: token_id for token_id, token in listed.items()}
    return int((checkpoint.json("added_tokens.json") | ids)[_PLACEHOLDER])
