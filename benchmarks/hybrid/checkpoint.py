"""A checkpoint in Qwen3.5-0.8B's shape, with random weights. It takes 1.7 GB."""

import math
from pathlib import Path

import torch

from benchmarks.common.rates import WEIGHT_BYTES
from benchmarks.gpu_report.models import checkpoints
from benchmarks.gpu_report.models.shapes import Shape
from tandem_compute.loading.weights import Weights
from tandem_compute.ops import StateCache
from tandem_core.model.checkpoint import Checkpoint
from tandem_decoder.model.families import architecture_of

_ROPE = {"rope_type": "default", "mrope_section": [11, 11, 10], "mrope_interleaved": True}
SHAPE = Shape(
    "qwen3_5",
    {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248320}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    | {"partial_rotary_factor": 0.25, "rope_theta": 1e7, "rope_scaling": _ROPE}
    | {"full_attention_interval": 4, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6}
    | {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
    | {"linear_num_value_heads": 16, "linear_value_head_dim": 128},
    {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
    | {"num_position_embeddings": 2304},
    torch.bfloat16,
)


def write(folder: Path) -> None:
    checkpoints.write(SHAPE, folder)


def step_bytes(folder: Path) -> float:
    """What a decode step must read: the layers and the head in 12 bits, and one state."""
    weights = Weights(Checkpoint(folder), "bfloat16")
    arch = architecture_of(weights)
    count = sum(
        math.prod(tensor.shape)
        for name, tensor in weights.stored.items()
        if name.startswith(arch.names.prefix)
    )
    return WEIGHT_BYTES * count + len(arch.delta.layers) * StateCache.slot_bytes(arch.delta.shape)
