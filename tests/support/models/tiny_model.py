"""A SmolVLM2 with random weights, in the published layout, small enough for fast tests."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

ROWS_PER_TILE = 16
WIDTH = 64
CONTEXT = 4096

SPECIAL_TOKENS = [
    *("<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
END_TOKEN, IMAGE_TOKEN = 1, 3

TEMPLATE = """<|im_start|>
{%- if persona is defined %}{{ persona | trim }}{% endif %}
{%- for turn in messages %}
    {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string
        else turn.content %}
    {{- turn.role | capitalize }}{{ ':' if parts[0].type == 'image' else ': ' }}
    {%- for part in parts %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
    {{- '<end_of_utterance>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""

_CORPUS = (
    "User: What is this? Describe the picture.\n\nAssistant: A story of a red frame from a video."
)


def write(folder, seed=0):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    config = SmolVLMConfig(
        image_token_id=IMAGE_TOKEN,
        pad_token_id=END_TOKEN,
        scale_factor=2,
        tie_word_embeddings=False,
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 72,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 64,
            "patch_size": 8,
        },
        text_config={
            "model_type": "llama",
            "vocab_size": tokenizer.get_vocab_size(),
            "hidden_size": WIDTH,
            "intermediate_size": 100,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": CONTEXT,
            "eos_token_id": END_TOKEN,
        },
    )
    torch.manual_seed(seed)
    model = SmolVLMForConditionalGeneration(config)
    # Use much larger weights than the default, so every position and pixel affects the answer.
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=1.5 * weight[0].numel() ** -0.5)
        else:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name, content in {
        "generation_config.json": {"eos_token_id": END_TOKEN},
        "processor_config.json": {"image_seq_len": ROWS_PER_TILE},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "preprocessor_config.json": {
            "size": {"longest_edge": 256},
            "max_image_size": {"longest_edge": 64},
            "image_mean": [0.5, 0.4, 0.3],
            "image_std": [0.5, 0.6, 0.7],
        },
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder
