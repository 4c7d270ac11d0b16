"""Builds the prompts of original-format InternVL, because transformers cannot."""

import re

import sentencepiece
from transformers import Qwen2Tokenizer

from tandem_core.model.checkpoint import Checkpoint
from tests.support.models.reference import Reference

_SYSTEM = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"  # noqa: RUF001
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_IMAGE = "<img><IMG_CONTEXT></img>\n"


class OriginalReference(Reference):
    """Builds the prompt itself. Only the frame timestamps come from the server."""

    def __init__(self, model):
        super().__init__(model)
        self._checkpoint = Checkpoint(model)

    def inputs_for(self, messages, reply):
        own_ids = self._encode(_prompt_text(messages, iter(reply["media"])))
        return super().inputs_for(messages, {"media": reply["media"], "prompt_token_ids": own_ids})

    def _encode(self, text):
        folder, decoder = self._checkpoint.folder, self._checkpoint.text_config["model_type"]
        if decoder == "qwen2":
            return Qwen2Tokenizer.from_pretrained(folder).encode(text)
        pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        listed = self._checkpoint.json("tokenizer_config.json")["added_tokens_decoder"]
        markers = {token["content"]: int(token_id) for token_id, token in listed.items()}
        ids = [markers["<s>"]] if decoder == "internlm2" else []
        for piece in re.split(f"({'|'.join(map(re.escape, markers))})", text):
            ids += [markers[piece]] if piece in markers else pieces.encode(piece)
        return ids


def _prompt_text(messages, reports):
    def text_of(part):
        if part["type"] == "text":
            return part["text"]
        frames = range(1, len(next(reports)["timestamps_s"]) + 1)
        return "".join(f"Frame{number}: {_IMAGE}" for number in frames) or _IMAGE

    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _SYSTEM}, *messages]
    text = ""
    for message in messages:
        content = message["content"]
        content = content if isinstance(content, str) else "".join(map(text_of, content))
        text += f"<|im_start|>{message['role']}\n{content}<|im_end|>"
    return f"{text}<|im_start|>assistant\n"
