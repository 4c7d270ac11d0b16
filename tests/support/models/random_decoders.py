"""Decoders with published shapes and random weights, which are created on the device."""

import math
from dataclasses import replace

import numpy as np
import torch

from tandem_compute.loading.weights import Weights
from tandem_compute.matrices import Quantized
from tandem_compute.ops import DeltaShape, Extent, token_indices
from tandem_core.contract import BLOCK_TOKENS, POSITION_AXES
from tandem_decoder.model.architecture import Architecture, DeltaConfig, Rope, TensorNames
from tandem_decoder.worker.runner import StepPlan

QWEN_7B = Architecture(
    layers=28,
    width=3584,
    mlp_width=18944,
    heads=28,
    kv_heads=4,
    head_dim=128,
    vocabulary=152064,
    context=32768,
    norm_epsilon=1e-6,
    rope=Rope(1e6, axes=(0,) * 64),
    names=TensorNames("model."),
    has_qkv_bias=True,
    may_tie=False,
)
TINY = replace(
    QWEN_7B,
    layers=1,
    width=32,
    mlp_width=32,
    heads=2,
    kv_heads=1,
    head_dim=16,
    vocabulary=32,
    rope=Rope(1e6, axes=(0,) * 8),
)
TINY_HYBRID = replace(
    TINY,
    layers=2,
    delta=DeltaConfig(frozenset([0]), DeltaShape(1, 2, key_dim=16, value_dim=16, taps=4)),
    gates_attention=True,
)


class RandomWeights(Weights):
    """With a `group_size` above 1, the layers' matrices are AWQ."""

    def __init__(self, dtype, device, group_size=1):
        self.dtype, self.group_size, self.stored = dtype, group_size, {}
        self._device = device

    def read(self, name, *shape, rows=None, columns=None, dtype=None):
        parts = zip(shape, (rows, columns, None), strict=False)
        taken = [size if part is None else len(part) for size, part in parts]
        tensor = torch.empty(taken, dtype=dtype or self.dtype, device=self._device)
        if name.endswith("A_log"):  # Slow decay, so that a state remembers a whole prompt.
            return tensor.fill_(-4)
        return tensor.fill_(1) if "norm" in name else tensor.normal_(std=shape[-1] ** -0.5)

    def matrix(self, layer, outputs, inputs, rows=None, columns=None):
        if self.group_size == 1 or ".layers." not in layer:
            matrix = self.read(layer, outputs, inputs, rows=rows, columns=columns)
        else:
            outputs, inputs = len(rows or range(outputs)), len(columns or range(inputs))
            groups, on = (outputs, inputs // self.group_size), {"device": self._device}
            matrix = Quantized(
                torch.randint(-(2**31), 2**31, (outputs, inputs // 8), dtype=torch.int32, **on),
                torch.randint(7, 9, groups, dtype=torch.uint8, **on),
                torch.full(groups, inputs**-0.5 / 5, dtype=torch.float16, **on),
            )
        return matrix


def extents_of(ranges, capacity):
    """Makes one sequence for each range of tokens. Each has KV blocks for `capacity` tokens."""
    blocks = math.ceil(capacity / BLOCK_TOKENS)
    return [
        Extent(tokens.start, tokens.stop, list(range(n * blocks, (n + 1) * blocks)))
        for n, tokens in enumerate(ranges)
    ]


def plan_of(extents, vocabulary=TINY.vocabulary):
    """A token's id depends only on its block and index, so it is the same in every step."""
    indices, row_counts = token_indices(extents)
    token_ids = [
        (extent.blocks[index // BLOCK_TOKENS] * 7919 + index) % vocabulary
        for extent in extents
        for index in range(extent.start, extent.end)
    ]
    positions = indices[:, None].repeat(POSITION_AXES, 1)
    return StepPlan(np.array(token_ids), positions, indices + 1, extents, row_counts.cumsum() - 1)
