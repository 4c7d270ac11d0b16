"""What each model family needs for its text. The other modules here name no family.

Most families need no entry in `FAMILIES`, because their own files have all that is needed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tandem_core.errors import StartupError
from tandem_core.model import tool_formats

Json = dict[str, Any]

_QWEN2_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks, such as the vowel signs of Hindi and Thai, are part of a word.
_QWEN3_5_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    """The tokens of a thinking model. Only `start` and `end` must be in its tokenizer."""

    start: str = "<think>"
    end: str = "</think>"
    answer_start: str = "<answer>"
    answer_end: str = "</answer>"
    # These surround the final result inside an answer.
    highlights: tuple[str, ...] = ("<|begin_of_box|>", "<|end_of_box|>")
    # A chat template that contains this text was written for a thinking model.
    template_hint: str = "think>"


@dataclass(frozen=True, slots=True)
class BuiltInTemplate:
    """A chat template that is used instead of the one in the checkpoint."""

    source: str
    end_of_turn: str
    # Computes the template's constants from config.json and tokenizer_config.json.
    constants: Callable[[Json, Json], Json]


@dataclass(frozen=True, slots=True)
class TextFamily:
    """The defaults apply to every model type, also to one that has no entry."""

    template: BuiltInTemplate | None = None
    reasoning: ReasoningMarkers = ReasoningMarkers()
    # Used if the chat template has no tools. Tandem then describes them in the prompt.
    tool_format: tool_formats.ToolFormat = tool_formats.JSON
    # The vocabulary is read from the first of these files that exists.
    vocabulary_files: tuple[str, ...] = ("tokenizer.json", "tokenizer.model", "vocab.json")
    # The pattern that splits text into words, by tokenizer_class. vocab.json does not have it.
    word_patterns: Mapping[str, str] = field(
        default_factory=lambda: {"Qwen2Tokenizer": _QWEN2_WORD_PATTERN}
    )
    # Whether video_preprocessor_config.json is part of `Checkpoint.metadata_digest`.
    hashes_video_config: bool = True
    end_of_turn: str | None = None  # It ends an answer, even if the configs do not list it.
    # Only for a model with recurrent layers: the token that starts each turn of a chat. The
    # gateway finds by it where the decoder should save states.
    turn_start: str | None = None


# InternVL's original checkpoints build their prompt in Python code, which Tandem never runs. The
# chat template in them is the language model's, and the vision model was not trained with it.
_INTERNVL_TEMPLATE = """
{{- bos_token if add_bos_token and bos_token else '' }}
{%- set system = [] if messages[0].role == 'system'
    else [{'role': 'system', 'content': default_system_text}] %}
{%- for turn in system + messages %}
    {{- '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>' + turn_separator }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"""
_INTERNVL2_SYSTEM_TEXT = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"  # noqa: RUF001
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_INTERNVL2_5_SYSTEM_TEXT = (
    "你是书生·万象，英文名是InternVL，"  # noqa: RUF001
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
# The default system text and the turn separator, by the `template` in config.json. They follow the
# model's authors. LMDeploy differs: it adds a newline after each internlm2-chat turn, and with Yi's
# tokenizer a space before each piece of text.
_INTERNVL_FORMATS = {
    "internlm2-chat": (_INTERNVL2_SYSTEM_TEXT, ""),
    "Hermes-2": (_INTERNVL2_SYSTEM_TEXT, ""),
    "internvl2_5": (_INTERNVL2_5_SYSTEM_TEXT, "\n"),
}


def _internvl_constants(config: Json, tokenizer_config: Json) -> Json:
    name = str(config.get("template"))
    if name not in _INTERNVL_FORMATS:
        raise StartupError(
            f"The model's config.json names the conversation template {name}, which is not "
            f"supported. These are: {', '.join(_INTERNVL_FORMATS)}."
        )
    system_text, turn_separator = _INTERNVL_FORMATS[name]
    return {
        "default_system_text": config.get("system_message") or system_text,
        "turn_separator": turn_separator,
        # InternVL's code lets the tokenizer add the BOS token. sentencepiece does so by default.
        "add_bos_token": tokenizer_config.get("add_bos_token", True),
        "bos_token": "",  # The tokenizer's own replaces this, if it has one.
    }


_QWEN_3_5 = TextFamily(
    tool_format=tool_formats.QWEN_3_5,
    # The published files name Qwen2's class, and transformers overrides that.
    word_patterns=dict.fromkeys(("Qwen2Tokenizer", "Qwen3_5Tokenizer"), _QWEN3_5_WORD_PATTERN),
    end_of_turn="<|im_end|>",
    turn_start="<|im_start|>",
)

# By the model_type in config.json.
FAMILIES = {
    "smolvlm": TextFamily(
        tool_format=tool_formats.BARE_JSON,
        hashes_video_config=False,  # SmolVLM never reads that file.
    ),
    "qwen3_5": _QWEN_3_5,
    "qwen3_5_moe": _QWEN_3_5,
    "glm4v_moe": TextFamily(tool_format=tool_formats.GLM_4_5),
    "internvl_chat": TextFamily(
        template=BuiltInTemplate(_INTERNVL_TEMPLATE, "<|im_end|>", _internvl_constants),
        # These models were trained with sentencepiece, and a converted tokenizer.json can differ.
        vocabulary_files=("tokenizer.model", "tokenizer.json", "vocab.json"),
    ),
}
