"""The families that the encoder knows, by their config's model_type."""

from collections.abc import Callable

from tandem_core.model.checkpoint import Checkpoint
from tandem_encoder.families.common.base import Family
from tandem_encoder.families.glm.layout import GLM
from tandem_encoder.families.internvl.layout import InternVL
from tandem_encoder.families.qwen.layout import Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from tandem_encoder.families.smolvlm.layout import SmolVLM

_FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "smolvlm": SmolVLM,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "internvl": InternVL,
    "internvl_chat": InternVL,
    "glm4v": GLM,
    "glm4v_moe": GLM,
}


def family_of(checkpoint: Checkpoint) -> Family:
    return checkpoint.as_family(_FAMILIES)
