"""Published models as tensor names and shapes only, which is enough for a dry-run load."""

import json
from pathlib import Path
from unittest.mock import ANY

import torch

from tandem_compute.loading.dry_run import dry_run_load
from tandem_compute.loading.tensor_files import StoredTensor
from tandem_compute.loading.weights import Weights
from tandem_compute.ranks import Ranks
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.families import architecture_of
from tandem_decoder.model.transformer import Transformer


def without_values(folder, shapes, dtype="bfloat16"):
    """A shape of None matches any shape."""

    def stored(name, shape):
        kind = torch.int32 if name.endswith((".qweight", ".qzeros")) else torch.bfloat16
        return StoredTensor(Path(), ANY if shape is None else tuple(shape), kind, 0, 0)

    return Weights(Checkpoint(folder), dtype, {n: stored(n, shape) for n, shape in shapes.items()})


def dry_run_decoder(weights, rank=0, size=1):
    arch, ranks = architecture_of(weights), Ranks(rank, size)
    return dry_run_load("decoder", weights, lambda empty, ops: Transformer(arch, empty, ops, ranks))


def internvl_awq(folder, kind, *, layers, width, mlp_width, heads, vocabulary):
    """An InternLM2 or Llama decoder with 8 KV heads of 128, packed as lmdeploy does."""
    text = {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "bias": False,
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
    }
    config = {"model_type": "internvl_chat", "llm_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "internlm2":
        tables, norms = ("model.tok_embeddings", "output"), ("attention_norm", "ffn_norm")
        linears = {"attention.wqkv": (width, width + 2048), "attention.wo": (width, width)}
        mlp = [f"feed_forward.{name}" for name in ("w1", "w3", "w2")]
    else:
        tables = "model.embed_tokens", "lm_head"
        norms = "input_layernorm", "post_attention_layernorm"
        linears = {f"self_attn.{n}_proj": (width, 1024 if n in "kv" else width) for n in "qkvo"}
        mlp = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    linears |= zip(mlp, [(width, mlp_width)] * 2 + [(mlp_width, width)], strict=True)

    shapes = {f"{name}.weight": (vocabulary, width) for name in tables}
    shapes["model.norm.weight"] = (width,)
    for layer in (f"model.layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.{name}.weight": (width,) for name in norms}
        for name, (inputs, outputs) in linears.items():
            shapes[f"{layer}.{name}.qweight"] = inputs, outputs // 8
            shapes[f"{layer}.{name}.qzeros"] = inputs // 128, outputs // 8
            shapes[f"{layer}.{name}.scales"] = inputs // 128, outputs
    named = {f"language_model.{name}": shape for name, shape in shapes.items()}
    return without_values(folder, named, "float16")
