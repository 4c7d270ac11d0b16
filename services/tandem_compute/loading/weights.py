"""Reads a checkpoint's tensors one at a time, so that a tier or a rank loads only its part."""

import hashlib
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tandem_compute.loading.adapter import adapted_tensors
from tandem_compute.loading.formats.base import Expected, Format, Part, index
from tandem_compute.loading.formats.registry import formats_of
from tandem_compute.loading.tensor_files import StoredTensor
from tandem_compute.matrices import Matrix, Packed, dense
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import PREPROCESSING_VERSION, Checkpoint

_PROGRESS_EVERY_S = 2.0
_SAMPLE_BYTES = 1024
# A stack of experts has its layer's name where other tensors have "weight".
_STACK = re.compile("^(gate_up|down)_proj")

log = logging.getLogger(__name__)

T = TypeVar("T")
Indices = Sequence[int]


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str,
        stored: Mapping[str, StoredTensor] | None = None,
        quantization: str | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.quantization = quantization  # The ops quantize, after this class has read a tensor.
        self.dtype_name = dtype
        self.dtype: torch.dtype = getattr(torch, dtype)
        formats = list(formats_of(checkpoint))  # First, so that a refusal names the format.
        self.stored = adapted_tensors(checkpoint) if stored is None else stored
        suffixes = {_STACK.sub("weight", name.rpartition(".")[2]) for name in self.stored}
        self.formats = [each for each in formats if each.marker in suffixes]  # Those in use.
        # Tensor parallelism may split a layer's inputs only at multiples of this.
        self.group_size = math.lcm(*(each.split_multiple for each in self.formats))

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def fingerprint(self) -> str:
        """Identifies the model. It samples every tensor, because fine-tunes share their configs."""
        precision = "+".join(filter(None, (self.dtype_name, self.quantization)))
        identity = f"{self.checkpoint.metadata_digest} {precision} {PREPROCESSING_VERSION}"
        digest = hashlib.sha256(identity.encode())
        for name, tensor in sorted(self.stored.items()):
            digest.update(name.encode() + tensor.middle(_SAMPLE_BYTES))
        return digest.hexdigest()[:32]

    def read(
        self,
        name: str,
        *shape: int,
        rows: Indices | None = None,
        columns: range | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Reads a tensor as floats. It unpacks a quantised weight, such as a tower's."""
        layer = name.removesuffix(".weight")
        if len(shape) == 2 and self.is_quantized(layer):
            packed = self.matrix(layer, shape[0], shape[1], rows, columns)
            return dense(packed, dtype or self.dtype)
        return self._plain(name, shape, rows, columns, dtype or self.dtype)

    def is_quantized(self, layer: str) -> bool:
        return any(f"{layer}.{each.marker}" in self for each in self.formats)

    def quantized_layers(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each, as its tensors give them."""
        return {
            layer: each.shape_of(*self.stored[name].shape)
            for name in self.stored
            for layer, _, suffix in [name.rpartition(".")]
            for each in self.formats
            if suffix == each.codes and f"{layer}.{each.marker}" in self
        }

    def matrix(
        self,
        layer: str,
        outputs: int,
        inputs: int,
        rows: Indices | None = None,
        columns: range | None = None,
    ) -> Matrix:
        """Reads a linear layer's weight, or some rows and columns of it. It stays packed."""
        part = Part(layer, outputs, inputs, rows or range(outputs), columns or range(inputs))
        if stored_as := self._format_of(part):
            return self._packed(stored_as, part)
        return self.read(f"{layer}.weight", outputs, inputs, rows=rows, columns=columns)

    def ignore(self, name: str) -> None:
        """Marks a tensor as unused on purpose, so that the dry run does not report it."""

    def _plain(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: Indices | None,
        columns: range | None,
        dtype: torch.dtype,
    ) -> Tensor:
        tensor = self._mapped(name, Expected(shape))
        if columns is not None:
            tensor = tensor[:, index(columns)]
        if rows is not None:
            tensor = tensor[index(rows)]
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def _packed(self, stored_as: Format, part: Part) -> Packed:
        tensors = {
            suffix: self._mapped(part.name_of(suffix), expected)
            for suffix, expected in self._expected(stored_as, part).items()
        }
        return stored_as.read(tensors, part)

    def _format_of(self, part: Part) -> Format | None:
        """The first format that fits the layer's tensors, or else the nearest. None for floats.

        A config lists its layers too, but by names that vary with the version of transformers.
        """

        def faults(candidate: Format) -> int:
            tensors = self._expected(candidate, part).items()
            return sum(bool(self._fault_in(part.name_of(s), e)) for s, e in tensors)

        marked = [each for each in self.formats if part.name_of(each.marker) in self]
        fitting = next((each for each in marked if not faults(each)), None)
        return fitting or min(marked, key=faults, default=None)

    def _expected(self, stored_as: Format, part: Part) -> dict[str, Expected]:
        return {
            suffix: expected
            for suffix, expected in stored_as.tensors(part.outputs, part.inputs).items()
            if not expected.is_optional or part.name_of(suffix) in self
        }

    def _mapped(self, name: str, expected: Expected) -> Tensor:
        if fault := self._fault_in(name, expected):
            raise StartupError(f"The model's {fault}.")
        return self.stored[name].mapped()

    def _fault_in(self, name: str, expected: Expected) -> str | None:
        if (stored := self.stored.get(name)) is None:
            return f"{name} is missing"
        if stored.shape != expected.shape:
            return f"{name} is {list(stored.shape)}, but its config implies {list(expected.shape)}"
        if expected.dtype and stored.dtype != expected.dtype:
            return f"{name} holds {stored.dtype}, not {str(expected.dtype).removeprefix('torch.')}"
        if not expected.dtype and stored.dtype == torch.float8_e4m3fn:
            return f"{name} holds FP8, but has no scale that the quantization_config describes"
        if not expected.dtype and not stored.dtype.is_floating_point:
            return f"{name} holds {stored.dtype}, not floats"
        return None


def with_progress(items: Sequence[T], what: str) -> Iterator[T]:
    """Yields `items` and logs progress. Other tiers' output would break a progress bar."""
    log.info("Loading %d %s", len(items), what)
    reported = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported > _PROGRESS_EVERY_S:
            log.info("Loaded %d of %d %s", done, len(items), what)
            reported = time.monotonic()
        yield item
