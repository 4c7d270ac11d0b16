"""Loads a model on the meta device, to validate its checkpoint and to measure its size."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Literal, NoReturn

import torch
from torch import Tensor

from tandem_compute.loading.weights import GemmShapes, Indices, Weights
from tandem_compute.matrices import Matrix, Quantized
from tandem_compute.ops import Activation, Experts, Linear, Lookup, Ops, Routing
from tandem_compute.reference import ReferenceOps
from tandem_core.errors import StartupError

Tier = Literal["encoder", "decoder"]

# The prefixes of the encoder's tensors, in all families. All other tensors are the decoder's.
_ENCODER_PREFIX = re.compile(
    r"(model\.)?(visual|vision_model|vision_tower|connector|multi_modal_projector|mlp1)\."
)
# Older versions of transformers saved these buffers. Tandem computes them from the config.
_DERIVED = ("rotary_emb.inv_freq", "embeddings.position_ids")
_MAX_LISTED_FAULTS = 4


def tier_of(name: str) -> Tier:
    return "encoder" if _ENCODER_PREFIX.match(name) else "decoder"


class DryRunLoad(Weights):
    """Weights that return meta tensors, and that count each read, its size and any mismatch."""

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
        read_shape = list(shape)
        for axis, part in enumerate((rows, columns)):
            if part is not None:
                read_shape[axis] = len(part)
        self.values += math.prod(read_shape)
        return self._empty(dtype or self.dtype, *read_shape)

    def ignore(self, name: str) -> None:
        if name in self:
            self.uses[name] += 1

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
    """Runs `load` without data. Raises if a tensor of this tier is missing, wrong or unused."""
    dry_run, disabled_level = DryRunLoad(weights), logging.root.manager.disable
    ops = _DryRunOps()
    logging.disable(logging.INFO)
    try:
        load(dry_run, ops)
    finally:
        logging.disable(disabled_level)
    faults = dry_run.faults + [
        f"{name} has no place in this architecture"
        for name in weights.stored
        if tier_of(name) == tier and not dry_run.uses[name] and not name.endswith(_DERIVED)
    ]
    if faults:
        # Keep the last fault, so that the message shows both missing and unused tensors.
        if len(faults) > _MAX_LISTED_FAULTS:
            more = f"and {len(faults) - _MAX_LISTED_FAULTS} more like these"
            faults = [*faults[: _MAX_LISTED_FAULTS - 1], faults[-1], more]
        raise StartupError(f"The model's tensors do not match its config: {'; '.join(faults)}.")
    if weights.quantization:
        dry_run.bytes -= ops.bf16_weights
    return dry_run


class _DryRunOps(ReferenceOps):
    device = torch.device("meta")

    def __init__(self) -> None:
        self.bf16_weights = 0  # Values in linear layers. int8 saves one byte for each.

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
        *,
        rounds: bool = False,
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
    raise RuntimeError("A model from a dry run has no values to compute with.")
