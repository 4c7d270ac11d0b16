"""Converts each family's config and tensor names to an Architecture."""

from dataclasses import replace
from functools import partial

from tandem_compute.loading.weights import Weights
from tandem_compute.ops import DeltaShape
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_decoder.model.architecture import (
    Architecture,
    DeltaConfig,
    MoeConfig,
    Rope,
    TensorNames,
)

# The language model's prefix depends on the family, and on the library that saved the checkpoint.
_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")
_QWEN3_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def _llama(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    _require("attention_bias", bool(checkpoint.text_config.get("attention_bias")), False)
    return _shared(checkpoint, names, has_qkv_bias=False)


def _qwen2(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    return _shared(checkpoint, names, has_qkv_bias=True)


def _qwen2_vl(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    return _with_axes(_qwen2(checkpoint, names), _in_blocks(_sections(checkpoint, 16, 24, 24)))


def _qwen3(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    return _llama(checkpoint, replace(names, head_norms=_QWEN3_NORMS))


def _qwen3_vl(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    axes = _interleaved(_sections(checkpoint, 24, 20, 20))
    deep_stack = checkpoint.config["vision_config"]["deepstack_visual_indexes"]
    return replace(_with_axes(_qwen3(checkpoint, names), axes), planes=1 + len(deep_stack))


def _qwen3_vl_moe(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    return _with_qwen_experts(_qwen3_vl(checkpoint, names), checkpoint, shared_width=0)


def _qwen3_5(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    text = checkpoint.text_config
    # `mtp` predicts further tokens, for speculative decoding.
    arch = _qwen3(checkpoint, replace(names, skipped=("mtp.",)))
    pairs = int(arch.head_dim * _rope_settings(checkpoint).get("partial_rotary_factor", 0.25)) // 2
    arch = replace(arch, rope=replace(arch.rope, axes=(0,) * pairs))
    arch = _with_axes(arch, _interleaved(_sections(checkpoint, 11, 11, 10)))
    shape = DeltaShape(
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        taps=text["linear_conv_kernel_dim"],
    )
    if shape.value_heads % shape.key_heads:
        raise StartupError(
            f"The model's {shape.value_heads} value heads cannot share {shape.key_heads} key heads "
            "evenly."
        )
    delta = DeltaConfig(_linear_attention_layers(text), shape)
    return replace(arch, delta=delta, gates_attention=True, norms_add_one=True)


def _qwen3_5_moe(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    own = replace(names, shared_expert="shared_expert", shared_expert_gate="shared_expert_gate")
    shared_width = checkpoint.text_config["shared_expert_intermediate_size"]
    return _with_qwen_experts(_qwen3_5(checkpoint, own), checkpoint, shared_width)


def _linear_attention_layers(text: Json) -> frozenset[int]:
    layers, interval = text["num_hidden_layers"], text.get("full_attention_interval", 4)
    kinds = text.get("layer_types") or [
        "linear_attention" if (layer + 1) % interval else "full_attention"
        for layer in range(layers)
    ]
    _require("number of layer_types", len(kinds), layers)
    for kind in kinds:
        _require("layer type", kind, "linear_attention", "full_attention")
    if "full_attention" not in kinds:
        raise StartupError("A model with no full_attention layer is not supported.")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")


def _with_qwen_experts(
    arch: Architecture, checkpoint: Checkpoint, shared_width: int
) -> Architecture:
    text = checkpoint.text_config
    _require("decoder_sparse_step", text.get("decoder_sparse_step", 1), 1)
    _require("mlp_only_layers", text.get("mlp_only_layers") or [], [])
    _require("norm_topk_prob", text.get("norm_topk_prob", True), True)
    mixture = MoeConfig(
        dense_layers=0,
        # transformers 5 saves Qwen3-VL's count under the second name.
        experts=text.get("num_experts") or text.get("num_local_experts") or text["num_experts"],
        experts_per_token=text["num_experts_per_tok"],
        expert_width=text["moe_intermediate_size"],
        shared_width=shared_width,
        normalises=True,
        scale=1,
        softmax=True,
    )
    return replace(arch, mlp_width=0, mixture=mixture)


def _internlm2(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    _require("bias", checkpoint.text_config["bias"], False)
    own = TensorNames(
        prefix=names.prefix,
        head=names.head.replace("lm_head", "output"),
        embeddings="tok_embeddings",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        attention_out="attention.wo",
        mlp_norm="ffn_norm",
        mlp="feed_forward",
        gate_up=("w1", "w3"),
        down="w2",
    )
    return _shared(checkpoint, own, has_qkv_bias=False)


def _internvl(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    decoders = {"qwen2": _qwen2, "qwen3": _qwen3, "llama": _llama, "internlm2": _internlm2}
    kind = checkpoint.text_config["model_type"]
    if kind not in decoders:
        raise StartupError(
            f"InternVL with a language model of type {kind} is not supported. "
            f"These are: {', '.join(decoders)}."
        )
    return decoders[kind](checkpoint, names)


def _glm4v(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    own = replace(
        names,
        gate_up=("gate_up_proj",),
        after_attention_norm="post_self_attn_layernorm",
        after_mlp_norm="post_mlp_layernorm",
    )
    arch = _shared(checkpoint, own, has_qkv_bias=True)
    arch = _with_axes(arch, _in_blocks(_sections(checkpoint, 8, 12, 12)))
    return replace(arch, rope=replace(arch.rope, pairs_neighbours=True))


def _glm4v_moe(checkpoint: Checkpoint, names: TensorNames) -> Architecture:
    text = checkpoint.text_config
    _require("n_group", text.get("n_group", 1), 1)
    mixture = MoeConfig(
        dense_layers=text["first_k_dense_replace"],
        experts=text["n_routed_experts"],
        experts_per_token=text["num_experts_per_tok"],
        expert_width=text["moe_intermediate_size"],
        shared_width=text["moe_intermediate_size"] * text["n_shared_experts"],
        normalises=text["norm_topk_prob"],
        scale=text["routed_scaling_factor"],
    )
    arch = _shared(checkpoint, names, has_qkv_bias=text["attention_bias"])
    return replace(_with_axes(arch, _in_blocks(_sections(checkpoint, 8, 12, 12))), mixture=mixture)


_FAMILIES = {
    "smolvlm": _llama,
    "qwen2_vl": _qwen2_vl,
    "qwen2_5_vl": _qwen2_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl_moe,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5_moe,
    "internvl": _internvl,
    "internvl_chat": _internvl,
    "glm4v": _glm4v,
    "glm4v_moe": _glm4v_moe,
}


def architecture_of(weights: Weights) -> Architecture:
    found = [p for p in _PREFIXES if any(name.startswith(f"{p}layers.") for name in weights.stored)]
    prefix = found[0] if found else _PREFIXES[0]
    head = "language_model.lm_head" if prefix.startswith("language_model.") else "lm_head"
    names = TensorNames(prefix, head)
    return weights.checkpoint.as_family(
        {model_type: partial(entry, names=names) for model_type, entry in _FAMILIES.items()}
    )


def _shared(checkpoint: Checkpoint, names: TensorNames, *, has_qkv_bias: bool) -> Architecture:
    """Reads the settings that have the same names in all families."""
    text, rope = checkpoint.text_config, _rope_settings(checkpoint)
    _require("hidden_act", text.get("hidden_act", "silu"), "silu")
    for setting in ("mlp_bias", "use_sliding_window"):
        _require(setting, bool(text.get(setting)), False)
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    _require("rotary scaling", scaling, "default", "mrope", "dynamic")
    heads = text.get("num_attention_heads", 32)
    kv_heads = text.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise StartupError(f"The model's {heads} heads cannot share {kv_heads} KV heads evenly.")
    head_dim = text.get("head_dim") or text["hidden_size"] // heads
    has_only_experts = "moe_intermediate_size" in text and "intermediate_size" not in text
    ties = [level.get("tie_word_embeddings") for level in (checkpoint.config, text)]
    return Architecture(
        layers=text["num_hidden_layers"],
        width=text["hidden_size"],
        mlp_width=0 if has_only_experts else text["intermediate_size"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=text["vocab_size"],
        context=text["max_position_embeddings"],
        norm_epsilon=text["rms_norm_eps"],
        rope=Rope(
            theta=rope["rope_theta"],
            axes=(0,) * int(head_dim * (rope.get("partial_rotary_factor") or 1) // 2),
            scaling_factor=rope["factor"] if scaling == "dynamic" else 1,
        ),
        names=names,
        has_qkv_bias=has_qkv_bias,
        may_tie=True in ties or False not in ties,
    )


def _rope_settings(checkpoint: Checkpoint) -> Json:
    """Older configs have some RoPE settings at the top level of the text config."""
    text = checkpoint.text_config
    return text | (text.get("rope_scaling") or {}) | (text.get("rope_parameters") or {})


def _sections(checkpoint: Checkpoint, *default: int) -> list[int]:
    """How many pairs of dims use each position axis."""
    return list(_rope_settings(checkpoint).get("mrope_section", default))


def _in_blocks(sections: list[int]) -> list[int]:
    return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]


def _interleaved(sections: list[int]) -> list[int]:
    """Pairs take the three axes in turn, and the remaining pairs take time."""
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))]


def _with_axes(arch: Architecture, axes: list[int]) -> Architecture:
    if len(axes) != len(arch.rope.axes):
        raise StartupError(
            f"The model's mrope_section adds up to {len(axes)}, but its heads have "
            f"{len(arch.rope.axes)} pairs of dims to rotate."
        )
    # transformers scales by the largest position and Tandem by the length. With M-RoPE they differ.
    _require("rotary scaling factor", arch.rope.scaling_factor, 1)
    return replace(arch, rope=replace(arch.rope, axes=tuple(axes)))


def _require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = " or ".join(map(str, supported))
        raise StartupError(f"The model's {setting} is {value}, and only {choices} is supported.")
