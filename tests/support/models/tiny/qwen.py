"""Qwen2-VL to Qwen3.5."""

from functools import partial

import torch
from transformers import AutoConfig

from tests.support.models.tiny import templates, vocabularies
from tests.support.models.tiny.recipe import CLIP_STATISTICS, DECODER, Recipe, renamed, v5_settings

_MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_SPECIAL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *_MARKERS.values())
_PATCHES = {"patch_size": 14, "temporal_patch_size": 2}
_TOWER = {**_PATCHES, "spatial_merge_size": 2, "depth": 2, "num_heads": 2}
_QWEN2_DECODER = {
    **DECODER,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    "sliding_window": 8,
    "use_sliding_window": False,
    "max_window_layers": 0,
}
_QWEN3_DECODER = {
    **DECODER,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "attention_bias": False,
    "rope_scaling": {"rope_type": "default", "mrope_section": [8, 4, 4], "mrope_interleaved": True},
}
_QWEN3_5_DECODER = {
    **_QWEN3_DECODER,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True},
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def qwen2_vl(overrides, vision):
    text = {**_QWEN2_DECODER, "tie_word_embeddings": True, **overrides}
    tower = {**_TOWER, "embed_dim": 32, "mlp_ratio": 2, "hidden_size": text["hidden_size"]}
    return _flat("Qwen2VL", "qwen2_vl", text, {**tower, **vision}, whole_file=False, shards=1)


def qwen2_5_vl(overrides, vision):
    text = {**_QWEN2_DECODER, **overrides}
    tower = {
        **_TOWER,
        "depth": 3,
        "hidden_size": 32,
        "hidden_act": "silu",
        "intermediate_size": 60,
        "out_hidden_size": text["hidden_size"],
        "window_size": 56,  # 2 x 2 merged patches.
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    }
    return _flat("Qwen2_5_VL", "qwen2_5_vl", text, {**tower, **vision}, whole_file=True, shards=2)


def qwen3_vl(overrides, vision):
    return _nested("Qwen3VL", "qwen3_vl", {**_QWEN3_DECODER, **overrides}, vision)


def qwen3_vl_moe(overrides, vision):
    text = {**_QWEN3_DECODER, **_EXPERTS, "norm_topk_prob": True, **overrides}
    return _nested("Qwen3VLMoe", "qwen3_vl_moe", text, vision, as_published=_experts_transposed)


def qwen3_5(overrides, vision):
    text = {**_QWEN3_5_DECODER, "tie_word_embeddings": True, **overrides}
    return _hybrid("Qwen3_5", "qwen3_5", text, vision)


def qwen3_5_moe(overrides, vision):
    text = {**_QWEN3_5_DECODER, **_EXPERTS, "shared_expert_intermediate_size": 128, **overrides}
    del text["intermediate_size"]
    return _hybrid("Qwen3_5Moe", "qwen3_5_moe", text, vision)


def _experts_transposed(tensors):
    return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}


def _hybrid(name, model_type, text, vision):
    def with_mtp(tensors):
        width = text["hidden_size"]
        dtype = tensors["model.language_model.norm.weight"].dtype
        return {**tensors, "mtp.fc.weight": torch.ones(width, 2 * width, dtype=dtype)}

    vision = {"depth": 2, "deepstack_visual_indexes": [], **vision}
    return _nested(name, model_type, text, vision, templates.QWEN3_5, with_mtp)


def _nested(name, model_type, text, vision, template=templates.QWEN3, as_published=dict):
    text = {**text, "model_type": f"{model_type}_text"}
    tower = {
        **_TOWER,
        "patch_size": 16,
        "depth": 4,
        "hidden_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
        "intermediate_size": 64,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 1, 2],
        **vision,
    }
    files, ids = vocabularies.qwen2(_SPECIAL, ("<think>", "</think>"))
    text = {**text, **_ends(ids)}
    shared = {**_markers(ids), "tie_word_embeddings": text["tie_word_embeddings"]}
    pixels = {
        **_PATCHES,
        "patch_size": tower["patch_size"],
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    return Recipe(
        AutoConfig.for_model(
            model_type, text_config=v5_settings(text), vision_config=tower, **shared
        ),
        {
            "architectures": [f"{name}ForConditionalGeneration"],
            "model_type": model_type,
            "text_config": {**text, "dtype": "float32"},
            "vision_config": {**tower, "model_type": model_type, "in_channels": 3},
            **shared,
        },
        {
            **files,
            **_generation(ids),
            "chat_template.json": {"chat_template": template},
            "preprocessor_config.json": {
                **pixels,
                "size": {"shortest_edge": 4 * 32**2, "longest_edge": 48 * 32**2},
                "image_processor_type": "Qwen2VLImageProcessorFast",
            },
            "video_preprocessor_config.json": {
                **pixels,
                "size": {"shortest_edge": 4 * 32**2, "longest_edge": 120 * 32**2},
                "video_processor_type": "Qwen3VLVideoProcessor",
            },
        },
        as_published,
        shards=3,
    )


def _flat(name, model_type, text, tower, whole_file, shards):
    files, ids = vocabularies.qwen2(_SPECIAL, whole_file=whole_file)
    text = {**text, **_ends(ids)}
    return Recipe(
        AutoConfig.for_model(
            model_type,
            text_config=v5_settings(text),
            vision_config=tower,
            tie_word_embeddings=text["tie_word_embeddings"],
            **_markers(ids),
        ),
        {
            "architectures": [f"{name}ForConditionalGeneration"],
            "model_type": model_type,
            "torch_dtype": "float32",
            "vision_config": {**tower, "in_chans": 3, "spatial_patch_size": tower["patch_size"]},
            **text,
            **_markers(ids),
        },
        {
            **files,
            **_generation(ids),
            "chat_template.json": {"chat_template": templates.QWEN2},
            "preprocessor_config.json": {
                **_PATCHES,
                **CLIP_STATISTICS,
                "merge_size": 2,
                "min_pixels": 4 * 28**2,
                "max_pixels": 48 * 28**2,
                "image_processor_type": "Qwen2VLImageProcessor",
                "processor_class": f"{name}Processor",
            },
        },
        partial(renamed, replacements={r"^model\.visual": "visual", r"\.language_model": ""}),
        shards,
    )


def _markers(ids):
    return {setting: ids[token] for setting, token in _MARKERS.items()}


def _ends(ids):
    return {"bos_token_id": ids["<|endoftext|>"], "eos_token_id": ids["<|im_end|>"]}


def _generation(ids):
    return {"generation_config.json": {"eos_token_id": [ids["<|im_end|>"], ids["<|endoftext|>"]]}}
