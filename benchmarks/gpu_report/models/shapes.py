"""The configs of the published models, and small ones of the same families for a dry run."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.gpu_report import plan


@dataclass(frozen=True)
class Shape:
    family: str  # Its name in tests/support/models/tiny.
    text: dict[str, Any]
    vision: dict[str, Any]
    dtype: torch.dtype  # On disk.
    awq_group: int | None = None
    max_image_tokens: int = 16384


_QWEN = {
    "num_hidden_layers": 28,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
}
_QWEN_7B = Shape(
    "qwen2_5_vl",
    _QWEN
    | {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 128000},
    {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    | {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]},
    torch.bfloat16,
)
_QWEN_2B_AWQ = Shape(
    "qwen2_vl",
    _QWEN
    | {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960}
    | {"num_attention_heads": 12, "num_key_value_heads": 2},
    {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16},
    torch.float16,
    awq_group=128,
)
# The dense layer and two of the 45 with experts, each of which takes 4.7 GB.
_GLM = Shape(
    "glm4v_moe",
    {"num_hidden_layers": 3, "max_position_embeddings": 65536, "vocab_size": 151552}
    | {"hidden_size": 4096, "intermediate_size": 10944, "moe_intermediate_size": 1408}
    | {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "routed_scaling_factor": 1.0}
    | {"rope_theta": 1e4, "rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]}},
    {"depth": 24, "hidden_size": 1536, "intermediate_size": 10944, "num_heads": 12}
    | {"image_size": 336},
    torch.bfloat16,
)

# Triton's interpreter takes milliseconds for each program of a kernel.
_SMALL = {"vocab_size": 368, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1 << 19}
_SMALL_EXPERTS = {"num_hidden_layers": 2, "moe_intermediate_size": 32}
_SMALL_EXPERTS |= {"n_routed_experts": 4, "num_experts_per_tok": 2}


def real(model: str, layers_of_7b: int) -> Shape:
    qwen_7b = replace(_QWEN_7B, text=_QWEN_7B.text | {"num_hidden_layers": layers_of_7b})
    return {
        plan.DENSE: qwen_7b,
        plan.DENSE_AWQ: replace(qwen_7b, dtype=torch.float16, awq_group=128),
        plan.SMALL_AWQ: _QWEN_2B_AWQ,
        plan.EXPERTS: _GLM,
    }[model]


def small(model: str) -> Shape:
    shape = real(model, 1)
    text = _SMALL | _SMALL_EXPERTS if model == plan.EXPERTS else _SMALL
    group = 32 if shape.awq_group else None
    return replace(shape, text=text, vision={}, awq_group=group, max_image_tokens=12)
