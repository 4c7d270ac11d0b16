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

from tandem_compute.loading.formats.base import Expected, Format, Part
from tandem_compute.loading.formats.registry import UNUSED_SUFFIXES
from tandem_compute.loading.weights import Indices, Weights
from tandem_compute.matrices import Matrix, Packed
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
        self.packed_values = 0  # `bytes` leaves these out until it is known which stay packed.
        self.uses: Counter[str] = Counter()
        self.faults: list[str] = []

    def ignore(self, name: str) -> None:
        if name in self:
            self.uses[name] += 1

    def _plain(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: Indices | None,
        columns: range | None,
        dtype: torch.dtype,
    ) -> Tensor:
        self._use(name, Expected(shape))
        read_shape = list(shape)
        for axis, part in enumerate((rows, columns)):
            if part is not None:
                read_shape[axis] = len(part)
        self.values += math.prod(read_shape)
        self.bytes += math.prod(read_shape) * dtype.itemsize
        return torch.empty(read_shape, dtype=dtype, device="meta")

    def _packed(self, stored_as: Format, part: Part) -> Packed:
        for suffix, expected in self._expected(stored_as, part).items():
            self._use(part.name_of(suffix), expected)
        for name in map(part.name_of, stored_as.placeholders):
            if name in self and not self.uses[name] and not self.stored[name].mapped().any():
                self.ignore(name)
        self.values += len(part.rows) * len(part.columns)
        self.packed_values += len(part.rows) * len(part.columns)
        return stored_as.empty(part)

    def _use(self, name: str, expected: Expected) -> None:
        self.uses[name] += 1
        if fault := self._fault_in(name, expected):
            self.faults.append(fault)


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
    unneeded = _DERIVED + UNUSED_SUFFIXES if weights.formats else _DERIVED
    faults = dry_run.faults + [
        f"{name} has no place in this architecture"
        for name in weights.stored
        if tier_of(name) == tier and not dry_run.uses[name] and not name.endswith(unneeded)
    ]
    if faults:
        # Keep the last fault, so that the message shows both missing and unused tensors.
        if len(faults) > _MAX_LISTED_FAULTS:
            more = f"and {len(faults) - _MAX_LISTED_FAULTS} more like these"
            faults = [*faults[: _MAX_LISTED_FAULTS - 1], faults[-1], more]
        raise StartupError(f"The model's tensors do not match its config: {'; '.join(faults)}.")
    unpacked_values = dry_run.packed_values - ops.packed_values
    dry_run.bytes += ops.packed_bytes + unpacked_values * weights.dtype.itemsize
    if weights.quantization:
        dry_run.bytes -= ops.bf16_weights
    return dry_run


class _DryRunOps(ReferenceOps):
    device = torch.device("meta")

    def __init__(self) -> None:
        self.bf16_weights = 0  # Values in linear layers. int8 saves one byte for each.
        self.packed_values = self.packed_bytes = 0

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
        *,
        rounds: bool = False,
    ) -> Linear:
        if not isinstance(weight, Tensor):
            self.packed_values += math.prod(weight.shape)
            self.packed_bytes += weight.nbytes
        elif weight.dtype == torch.bfloat16:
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
