"""Loading a model with no values, to find what is wrong with a checkpoint and what it weighs."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Literal, NoReturn

import torch
from torch import Tensor

from tandem_compute.awq import Matrix, Quantized
from tandem_compute.loading.weights import GemmShapes, Indices, Weights
from tandem_compute.ops import Activation, Experts, Linear, Lookup, Ops, Routing
from tandem_compute.reference import ReferenceOps
from tandem_core.errors import StartupError

Tier = Literal["encoder", "decoder"]

# How each family's names begin. All other tensors are the decoder's.
_VISION = re.compile(
    r"(model\.)?(visual|vision_model|vision_tower|connector|multi_modal_projector|mlp1)\."
)
# Older versions of transformers saved these, which follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "embeddings.position_ids")
_LISTED_FAULTS = 4


def tier_of(name: str) -> Tier:
    return "encoder" if _VISION.match(name) else "decoder"


class DryRunLoad(Weights):
    """Hands out tensors on the meta device, and keeps the accounts."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.checkpoint, weights.dtype_name, weights.stored)
        self.bytes = 0
        self.values = 0
        self.uses: Counter[str] = Counter()
        self.faults: list[str] = []

    def read(
        self,
        name: str,
        *shape: int,
        rows: Indices | None = None,
        columns: range | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        self._use(name, shape)
        taken = list(shape)
        for axis, part in enumerate((rows, columns)):
            if part is not None:
                taken[axis] = len(part)
        self.values += math.prod(taken)
        return self._empty(dtype or self.dtype, *taken)

    def ignore(self, name: str) -> None:
        self.uses[name] += name in self

    def _quantized(self, shapes: GemmShapes, rows: Indices, columns: range) -> Quantized:
        for name, shape in shapes.items():
            self._use(name, shape)
        self.values += len(rows) * len(columns)
        groups = len(rows), len(columns) // self.group_size
        return Quantized(
            self._empty(torch.int32, len(rows), len(columns) // 8),
            self._empty(torch.uint8, *groups),
            self._empty(torch.float16, *groups),
        )

    def _use(self, name: str, shape: tuple[int, ...]) -> None:
        self.uses[name] += 1
        if fault := self._fault_in(name, shape):
            self.faults.append(fault)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        return torch.empty(shape, dtype=dtype, device="meta")


def dry_run_load(
    tier: Tier, weights: Weights, load: Callable[[Weights, Ops], object]
) -> DryRunLoad:
    """Refuses a checkpoint unless `load` reads all of the tier's tensors, and needs no other."""
    rehearsal, silenced = DryRunLoad(weights), logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        load(rehearsal, ops := _IdleOps())
    finally:
        logging.disable(silenced)
    faults = rehearsal.faults + [
        f"{name} has no place in this architecture"
        for name in weights.stored
        if tier_of(name) == tier and not rehearsal.uses[name] and not name.endswith(_DERIVED)
    ]
    if faults:
        if len(faults) > _LISTED_FAULTS:  # With the last, so that both kinds of fault show.
            more = f"and {len(faults) - _LISTED_FAULTS} more like these"
            faults = [*faults[: _LISTED_FAULTS - 1], faults[-1], more]
        raise StartupError(f"The model's tensors do not match its config: {'; '.join(faults)}.")
    if weights.quantization:
        rehearsal.bytes -= ops.bf16_weights
    return rehearsal


class _IdleOps(ReferenceOps):
    device = torch.device("meta")

    def __init__(self) -> None:
        self.bf16_weights = 0  # In linear layers. Each is a byte smaller in int8.

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
    ) -> Linear:
        if isinstance(weight, Tensor) and weight.dtype == torch.bfloat16:
            self.bf16_weights += weight.numel()
        return _never_run

    def table(self, weight: Tensor) -> tuple[Lookup, Linear]:
        return _never_run, self.linear(weight)

    def experts(self, routing: Routing, weights: Iterable[tuple[Matrix, Matrix]]) -> Experts:
        for matrix in chain.from_iterable(weights):
            self.linear(matrix)
        return _never_run


def _never_run(*_: object, **__: object) -> NoReturn:
    raise RuntimeError("A rehearsed model has no values to compute with.")
