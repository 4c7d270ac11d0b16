"""A tiny model that always outputs SCRIPT: reasoning and an answer, in GLM-4.1V's format.

Its layers output zero, so each token depends only on the previous one. No token may repeat.
"""

import itertools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer

THOUGHT, ANSWER = "h,é z", "4;2"
MARKERS = ["<think>", "</think>", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>"]
SCRIPT = [
    *("\n", "<think>", "\t", *THOUGHT, "\r", "</think>", "\f"),
    *("<answer>", "4", "<|begin_of_box|>", ";", "2", "<|end_of_box|>", "</answer>"),
]
EXTRA_ROWS = 5  # The LM head has this many more rows than the tokenizer has tokens.

TEMPLATE = """
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\\n' }}
    {%- if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
    {%- if turn.content is string %}{{ turn.content }}{% else %}
        {%- for part in turn.content %}{{ part.text or '<image>' }}{% endfor %}
    {%- endif %}<end_of_utterance>
{%- endfor %}<|im_start|>
{%- if enable_thinking is defined %}{{ '<think>\\t' if enable_thinking else '<think></think>\\f' }}
{%- endif %}"""


def write(tiny, folder):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    first = Tokenizer(Checkpoint(folder)).size
    added = {at: {"content": marker, "special": False} for at, marker in enumerate(MARKERS, first)}
    _edit(folder / "tokenizer_config.json", added_tokens_decoder=added)
    checkpoint = Checkpoint(folder)
    tokenizer = Tokenizer(checkpoint)
    rows = tokenizer.size + EXTRA_ROWS
    ends = [*checkpoint.end_token_ids, tokenizer.markers["</answer>"]]
    _edit(folder / "generation_config.json", eos_token_id=ends)
    _edit(folder / "config.json", text_config=checkpoint.text_config | {"vocab_size": rows})

    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if "text_model" in name and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
    width = len(weights["model.text_model.norm.weight"].fill_(1))
    inputs = torch.randn(rows, width, generator=torch.Generator().manual_seed(0))
    head = torch.zeros_like(inputs)
    script_ids = [at for text in ["<|im_start|>", *SCRIPT] for at in tokenizer.encode(text)]
    assert len(set(script_ids)) == len(script_ids)
    for before, after in itertools.pairwise(script_ids):
        head[after] = inputs[before] / 2
    weights |= {"model.text_model.embed_tokens.weight": inputs, "lm_head.weight": head}
    save_file(weights, folder / "model.safetensors")
    return folder


def _edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
