"""The conversation formats of InternVL's original checkpoints.

Their config names a format that the checkpoint's own code builds. The chat template beside it is
the language model's, which the vision model was not trained with.
"""

from dataclasses import dataclass, replace

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint

END_OF_TURN = "<|im_end|>"

# ChatML, which always opens with a system turn. It reads a `Conversation` as `format`.
TEMPLATE = """
{{- bos_token if format.has_bos else '' }}
{%- set opening = [] if messages[0].role == 'system'
    else [{'role': 'system', 'content': format.system_text}] %}
{%- for turn in opening + messages %}
    {{- '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>' + format.after_turn }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"""


@dataclass(frozen=True, slots=True)
class Conversation:
    system_text: str
    after_turn: str = ""
    has_bos: bool = True


_INTERNVL2 = Conversation(
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"  # noqa: RUF001
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_FORMATS = {
    "internlm2-chat": _INTERNVL2,
    "Hermes-2": _INTERNVL2,
    "internvl2_5": Conversation(
        "你是书生·万象，英文名是InternVL，"  # noqa: RUF001
        "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。",
        after_turn="\n",
    ),
}


def has_conversation_format(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "internvl_chat"


def conversation_of(checkpoint: Checkpoint) -> Conversation:
    if (name := str(checkpoint.config.get("template"))) not in _FORMATS:
        raise StartupError(
            f"The model's config.json names the conversation template {name}, which is not "
            f"supported. These are: {', '.join(_FORMATS)}."
        )
    return replace(
        _FORMATS[name],
        system_text=checkpoint.config.get("system_message") or _FORMATS[name].system_text,
        # The authors leave it to the tokenizer, and sentencepiece ones add it unless told not to.
        has_bos=checkpoint.json("tokenizer_config.json").get("add_bos_token", True),
    )
