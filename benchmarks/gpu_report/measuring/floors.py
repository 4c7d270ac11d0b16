"""Floors: lower bounds on a GPU's time for some work, from its bandwidth and its FLOP/s."""

import math
from dataclasses import dataclass
from typing import Self

from tandem_compute.loading.weights import Weights
from tandem_decoder.model.families import architecture_of

# The goals: the most time that each kind of work should take, as a multiple of its floor.
DECODE_GOAL, AWQ_DECODE_GOAL, PREFILL_GOAL, TOWER_GOAL = 1.25, 1.6, 1.4, 1.7


@dataclass(frozen=True)
class Rates:
    bytes_per_s: float
    operations_per_s: float


@dataclass(frozen=True)
class Work:
    read_bytes: float
    operations: float

    def floor_s(self, rates: Rates) -> float:
        return max(self.read_bytes / rates.bytes_per_s, self.operations / rates.operations_per_s)


@dataclass(frozen=True)
class Costs:
    """The bytes and FLOPs of each kind of work, for a Qwen2.5-VL checkpoint."""

    weights: Weights
    matrix_bytes: int  # What a decode step reads: the layers and the head.

    @classmethod
    def of(cls, weights: Weights) -> Self:
        read = (t for n, t in weights.stored.items() if n.startswith(("model.layers.", "lm_head.")))
        return cls(weights, sum(math.prod(t.shape) * t.dtype.itemsize for t in read))

    def decode(self, batch: int, context: float) -> Work:
        arch = architecture_of(self.weights)
        token_bytes = arch.layers * 2 * arch.kv_heads * arch.head_dim * self.weights.dtype.itemsize
        operations = self._token_operations(context) + 2 * arch.width * arch.vocabulary
        return Work(self.matrix_bytes + batch * context * token_bytes, batch * operations)

    def prefill(self, tokens: int) -> Work:
        # On average, a token attends to half of the prompt.
        return Work(self.matrix_bytes, tokens * self._token_operations(tokens / 2))

    def tower(self, tokens: int) -> Work:
        vision = self.weights.checkpoint.config["vision_config"]
        patches = tokens * vision["spatial_merge_size"] ** 2
        operations = read_bytes = 0
        for name, tensor in self.weights.stored.items():
            if name.startswith("visual.") and len(tensor.shape) > 1:
                rows = tokens if name.startswith("visual.merger.") else patches
                operations += 2 * rows * math.prod(tensor.shape)
                read_bytes += math.prod(tensor.shape) * self.weights.dtype.itemsize
        window = (vision["window_size"] // vision["patch_size"]) ** 2
        whole_layers = len(vision["fullatt_block_indexes"])
        attended = whole_layers * patches + (vision["depth"] - whole_layers) * window
        return Work(read_bytes, operations + 4 * patches * attended * vision["hidden_size"])

    def _token_operations(self, attended_tokens: float) -> float:
        arch = architecture_of(self.weights)
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        products = 2 * arch.width * (2 * queries + 2 * keys + 3 * arch.mlp_width)
        return arch.layers * (products + 4 * queries * attended_tokens)
