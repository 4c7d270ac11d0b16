"""Each family's entry: its config and tensor names, in the terms of the shared layers."""

from dataclasses import dataclass

from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import StartupError


@dataclass(frozen=True, slots=True)
class Architecture:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope_theta: float
    # For each rotated pair of dims, the axis of a position that turns it: time, height or width.
    rope_axes: tuple[int, ...]
    # Planes in an embedding row.
    planes: int
    # What the names of the embedding, the layers and the last norm begin with.
    prefix: str
    head_name: str


def _smolvlm(checkpoint: Checkpoint) -> Architecture:
    text = checkpoint.config["text_config"]
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    _require("rotary scaling", rope.get("rope_type", rope.get("type", "default")), "default")
    _require("activation", text.get("hidden_act", "silu"), "silu")
    _require("bias setting", bool(text.get("attention_bias") or text.get("mlp_bias")), False)
    heads = text.get("num_attention_heads", 32)
    head_dim = text.get("head_dim") or text["hidden_size"] // heads
    prefix = "model.text_model."
    tied = checkpoint.config.get("tie_word_embeddings", False)
    return Architecture(
        layers=text["num_hidden_layers"],
        width=text["hidden_size"],
        mlp_width=text["intermediate_size"],
        heads=heads,
        kv_heads=text.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        vocabulary=text["vocab_size"],
        context=text["max_position_embeddings"],
        norm_epsilon=text["rms_norm_eps"],
        rope_theta=rope.get("rope_theta") or text["rope_theta"],
        rope_axes=(0,) * (head_dim // 2),
        planes=1,
        prefix=prefix,
        head_name=f"{prefix}embed_tokens.weight" if tied else "lm_head.weight",
    )


def _require(setting: str, value: object, supported: object) -> None:
    if value != supported:
        raise StartupError(f"The model's {setting} is {value}, and only {supported} is supported.")


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    return checkpoint.as_family({"smolvlm": _smolvlm})
