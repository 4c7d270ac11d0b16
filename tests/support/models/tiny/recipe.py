"""The description of a family's tiny checkpoint, and the sizes that all families share."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedConfig

CONTEXT = 2048
# Like some published vocabularies, this size is odd and larger than the tokenizer.
VOCABULARY = 501
# A tiny head has few RoPE frequencies. With a published theta, most would be almost zero.
THETA = 40.0

DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "hidden_act": "silu",
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": THETA,
    "tie_word_embeddings": False,
}
CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class Recipe:
    twin_config: PreTrainedConfig
    published_config: dict
    files: dict  # Maps a file name to its content: a dict for JSON, text or bytes.
    as_published: Callable = dict  # Converts the twin's tensors to the published layout.
    shards: int = 1
    suffix: str = "safetensors"


def v5_settings(text):
    """Converts a language model's published settings to the format of transformers 5."""
    text = dict(text)
    rope = {**(text.pop("rope_scaling", None) or {}), "rope_theta": text.pop("rope_theta")}
    kind = rope.pop("type", rope.get("rope_type", "default"))
    rope["rope_type"] = "default" if kind == "mrope" else kind
    if "partial_rotary_factor" in text:
        rope["partial_rotary_factor"] = text["partial_rotary_factor"]
    return {**text, "rope_parameters": rope}


def renamed(tensors, replacements):
    for pattern, replacement in replacements.items():
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
    return tensors
