"""InternVL in the -hf format, and in the original format, which is converted from it."""

from functools import partial

import torch
from transformers import AutoConfig

from tests.support.models.tiny import templates, vocabularies
from tests.support.models.tiny.recipe import DECODER, Recipe, renamed, v5_settings

TILE = 48
ROWS_PER_TILE = 9
MAX_TILES = 6

_CHAT = ("<|im_start|>", "<|im_end|>")
_IMAGE = ("<img>", "</img>", "<IMG_CONTEXT>")
_STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_TOWER = {
    "image_size": TILE,
    "patch_size": 8,
    "hidden_size": 32,
    "hidden_act": "gelu",
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "layer_norm_eps": 1e-6,
    "norm_type": "layer_norm",
    "attention_bias": True,
    "use_qk_norm": False,
}
_QWEN2 = {**DECODER, "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}

_HF_NAMES = {
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"^model\.": "",
}
_ORIGINAL_NAMES = {
    r"^vision_tower": "vision_model",
    r"\.layer\.": ".layers.",
    r"attention\.projection_layer": "attn.proj",
    r"\.attention\.": ".attn.",
    r"lambda_": "ls",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"cls_token": "class_embedding",
    r"position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"multi_modal_projector\.layer_norm": "mlp1.0",
    r"multi_modal_projector\.linear_1": "mlp1.1",
    r"multi_modal_projector\.linear_2": "mlp1.3",
}
_INTERNLM2_NAMES = {
    r"embed_tokens": "tok_embeddings",
    r"lm_head": "output",
    r"self_attn\.o_proj": "attention.wo",
    r"self_attn\.qkv": "attention.wqkv",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
}


def internvl_hf(overrides, vision):
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    special = ("<|endoftext|>", *_CHAT, *named.values())
    files, ids = vocabularies.qwen2(special, extra_special_tokens=named, **named)
    text = {**_QWEN2, "eos_token_id": ids["<|im_end|>"], **overrides}
    twin = _twin(text, {**_TOWER, **vision}, ids)
    published = {
        **twin.to_diff_dict(),
        "architectures": ["InternVLForConditionalGeneration"],
        "torch_dtype": "float32",
        "text_config": text,
    }
    files |= {
        "chat_template.jinja": templates.INTERNVL_HF,
        "generation_config.json": {"eos_token_id": ids["<|im_end|>"]},
        "processor_config.json": {
            "image_seq_length": ROWS_PER_TILE,
            "processor_class": "InternVLProcessor",
        },
        "preprocessor_config.json": {
            **_STATISTICS,
            "size": {"height": TILE, "width": TILE},
            "crop_to_patches": False,  # The processor turns it on.
            "min_patches": 1,
            "max_patches": MAX_TILES,
            "resample": 3,
            "image_processor_type": "GotOcr2ImageProcessorFast",
            "processor_class": "InternVLProcessor",
        },
    }
    return Recipe(twin, published, files, partial(renamed, replacements=_HF_NAMES))


def internvl_qwen2(overrides, vision):
    files, ids = vocabularies.qwen2(
        ("<|endoftext|>", *_CHAT, *_IMAGE), whole_file=False, chat_template=templates.TEXT_ONLY
    )
    files["generation_config.json"] = {"eos_token_id": [ids[token] for token in _CHAT]}
    text = {**_QWEN2, "eos_token_id": ids["<|im_end|>"], "tie_word_embeddings": True, **overrides}
    tower = {**_TOWER, **vision}
    config = _original_config(text, tower, "Hermes-2")
    return Recipe(_twin(text, tower, ids), config, files | _centre_crop(), _as_original)


def internlm2(overrides, vision):
    files, ids = vocabularies.pieces(
        {"<|im_end|>": "[UNUSED_TOKEN_145]", "<|im_start|>": "[UNUSED_TOKEN_146]"},
        _IMAGE,
        tokenizer_class="InternLM2Tokenizer",
        auto_map={"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]},
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template="{{ bos_token }}" + templates.TEXT_ONLY,
    )
    files["generation_config.json"] = {"_from_model_config": True}
    text = {**_llama(), "rope_scaling": {"type": "dynamic", "factor": 2.0}, **overrides}
    published = {
        **text,
        "model_type": "internlm2",
        "architectures": ["InternLM2ForCausalLM"],
        "bias": False,
    }
    tower = {**_TOWER, **vision}
    return Recipe(
        _twin(text, tower, ids),
        _original_config(published, tower, "internlm2-chat"),
        files | _centre_crop(),
        partial(_as_internlm2, kv_heads=text["num_key_value_heads"]),
        shards=2,
        suffix="bin",
    )


def yi(overrides, vision):
    files, ids = vocabularies.pieces(
        {token: token for token in (*_CHAT, "<img>", "</img>")},
        ["<IMG_CONTEXT>"],
        tokenizer_class="LlamaTokenizer",
        legacy=True,
        add_bos_token=False,
        bos_token="<|startoftext|>",
        eos_token="<|endoftext|>",
        pad_token="<unk>",
        chat_template=templates.TEXT_ONLY,
    )
    files["generation_config.json"] = {"_from_model_config": True}
    text = {**_llama(), "attention_bias": False, "eos_token_id": ids["<|im_end|>"], **overrides}
    intern_vit_6b = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}
    tower = {**_TOWER, **intern_vit_6b, **vision}
    config = _original_config(text, tower, "Hermes-2")
    return Recipe(_twin(text, tower, ids), config, files | _centre_crop(), _as_original, shards=2)


def _llama():
    return {
        **DECODER,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def _twin(text, tower, ids):
    return AutoConfig.for_model(
        "internvl",
        text_config=v5_settings(text),
        vision_config={**tower, "use_mean_pooling": True, "use_absolute_position_embeddings": True},
        image_token_id=ids["<IMG_CONTEXT>"],
        image_seq_length=(tower["image_size"] // tower["patch_size"] // 2) ** 2,
        downsample_ratio=0.5,
        tie_word_embeddings=text["tie_word_embeddings"],
    )


def _original_config(text, tower, template):
    published = renamed(tower, {"attention_bias": "qkv_bias", "use_qk_norm": "qk_normalization"})
    return {
        "architectures": ["InternVLChatModel"],
        "auto_map": {
            "AutoConfig": "configuration_internvl_chat.InternVLChatConfig",
            "AutoModel": "modeling_internvl_chat.InternVLChatModel",
        },
        "model_type": "internvl_chat",
        "torch_dtype": "float32",
        "template": template,
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": tower["image_size"],
        "min_dynamic_patch": 1,
        "max_dynamic_patch": MAX_TILES,
        "use_thumbnail": True,
        "ps_version": "v2",
        "select_layer": -1,
        "llm_config": text,
        "vision_config": {**published, "model_type": "intern_vit_6b", "num_channels": 3},
    }


def _centre_crop():
    """Original checkpoints include this config, but their tiling does not use it."""
    crop = {"crop_size": TILE, "size": TILE, "do_center_crop": True, "resample": 3}
    extractor = {"feature_extractor_type": "CLIPFeatureExtractor"}
    return {"preprocessor_config.json": {**crop, **_STATISTICS, **extractor}}


def _as_original(tensors):
    tensors = renamed(tensors, _HF_NAMES | _ORIGINAL_NAMES)
    return _fused(tensors, ".attn.", groups=1)


def _as_internlm2(tensors, kv_heads):
    return renamed(_fused(_as_original(tensors), ".self_attn.", kv_heads), _INTERNLM2_NAMES)


def _fused(tensors, module, groups):
    """Fuses q, k and v. For each group, the rows are its queries, keys, then values."""
    tensors = dict(tensors)
    for name in [name for name in tensors if f"{module}q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        rows = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1)
        tensors[name.replace("q_proj", "qkv")] = rows.flatten(0, 1)
    return tensors
