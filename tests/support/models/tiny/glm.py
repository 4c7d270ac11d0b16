"""GLM-4.1V, and GLM-4.5V with its experts."""

from transformers import AutoConfig

from tests.support.models.tiny import templates, vocabularies
from tests.support.models.tiny.recipe import CLIP_STATISTICS, DECODER, Recipe, v5_settings

_MARKERS = {
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
}
_ENDS = ("<|endoftext|>", "<|user|>", "<|observation|>")
_SPECIAL = (*_ENDS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>", *_MARKERS.values())
_ORDINARY = ("<think>", "</think>", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>")
_PATCHES = {"patch_size": 14, "temporal_patch_size": 2}
_DECODER = {
    **DECODER,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]},
}


def glm4v(overrides, vision):
    """Uses the flat config, with no text_config, that GLM-4.1V was first published with."""
    text = {**_DECODER, "hidden_size": 256, **overrides}
    text, top, files = _shared(text, vision, templates.GLM_4_1, (*_ENDS, "</answer>"))
    published = {
        "architectures": ["Glm4vForConditionalGeneration"],
        "model_type": "glm4v",
        "torch_dtype": "float32",
        **text,
        **top,
    }
    return Recipe(
        AutoConfig.for_model("glm4v", text_config=v5_settings(text), **top), published, files
    )


def glm4v_moe(overrides, vision):
    text = {
        **_DECODER,
        "model_type": "glm4v_moe_text",
        "num_hidden_layers": 3,
        "head_dim": 32,
        "use_qk_norm": False,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        **overrides,
    }
    text, top, files = _shared(text, vision, templates.GLM_4_5, _ENDS)
    published = {
        "architectures": ["Glm4vMoeForConditionalGeneration"],
        "model_type": "glm4v_moe",
        "dtype": "float32",
        "text_config": v5_settings(text),
        **top,
    }
    twin = AutoConfig.for_model("glm4v_moe", text_config=v5_settings(text), **top)
    return Recipe(twin, published, files, _one_tensor_per_expert, shards=3)


def _shared(text, vision, template, ends):
    files, ids = vocabularies.glm(_SPECIAL, _ORDINARY)
    special = {"eos_token_id": [ids[end] for end in ends], "pad_token_id": ids["<|endoftext|>"]}
    top = {
        **{setting: ids[token] for setting, token in _MARKERS.items()},
        "tie_word_embeddings": text["tie_word_embeddings"],
        "vision_config": {
            **_PATCHES,
            "spatial_merge_size": 2,
            "depth": 2,
            "num_heads": 2,
            "hidden_size": 32,
            "hidden_act": "silu",
            "intermediate_size": 96,
            "out_hidden_size": text["hidden_size"],
            "attention_bias": False,
            "image_size": 70,
            "rms_norm_eps": 1e-5,
            **vision,
        },
    }
    pixels = {**_PATCHES, **CLIP_STATISTICS, "merge_size": 2, "processor_class": "Glm4vProcessor"}
    files |= {
        "chat_template.jinja": template,
        "generation_config.json": special,
        "preprocessor_config.json": {
            **pixels,
            "size": {"shortest_edge": 8 * 28**2, "longest_edge": 96 * 28**2},
            "image_processor_type": "Glm4vImageProcessor",
        },
        "video_preprocessor_config.json": {
            **pixels,
            "size": {"shortest_edge": 8 * 28**2, "longest_edge": 160 * 28**2},
            "video_processor_type": "Glm4vVideoProcessor",
        },
    }
    return {**text, **special}, top, files


def _one_tensor_per_expert(tensors):
    published = {}
    for name, tensor in tensors.items():
        layer, is_stacked, part = name.partition(".experts.")
        if not is_stacked:
            published[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
        for number, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                published[f"{layer}.experts.{number}.{part}.weight"] = weight
    return published
