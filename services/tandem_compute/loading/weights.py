"""Reads a checkpoint's tensors one at a time, so that a tier or a rank loads only its part."""

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tandem_compute.loading.tensor_files import StoredTensor, stored_tensors
from tandem_compute.matrices import Matrix, Quantized
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import PREPROCESSING_VERSION, Checkpoint

_PROGRESS_EVERY_S = 2.0
_SAMPLE_BYTES = 1024

log = logging.getLogger(__name__)

T = TypeVar("T")
Indices = Sequence[int]
GemmShapes = dict[str, tuple[int, int]]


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
        self.stored = stored_tensors(checkpoint) if stored is None else stored
        # Tensor parallelism may split a layer's inputs only at multiples of this.
        self.group_size = checkpoint.awq_group_size() if has_packed_layers(self.stored) else 1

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
        tensor = self._mapped(name, shape)
        if columns is not None:
            tensor = tensor[:, columns.start : columns.stop]
        if rows is not None:
            tensor = tensor[_index(rows)]
        return tensor.to(dtype or self.dtype, memory_format=torch.contiguous_format, copy=True)

    def matrix(
        self,
        layer: str,
        outputs: int,
        inputs: int,
        rows: Indices | None = None,
        columns: range | None = None,
    ) -> Matrix:
        """Reads a linear layer's weight, or some rows and columns of it. AWQ stays packed."""
        if f"{layer}.qweight" not in self:
            return self.read(f"{layer}.weight", outputs, inputs, rows=rows, columns=columns)
        if inputs % self.group_size or outputs % 8:
            raise StartupError(
                f"The model's {layer} has {inputs} inputs and {outputs} outputs. AWQ needs whole "
                f"groups of {self.group_size} inputs, and outputs in eights."
            )
        groups = inputs // self.group_size
        shapes = {
            f"{layer}.qweight": (inputs, outputs // 8),
            f"{layer}.qzeros": (groups, outputs // 8),
            f"{layer}.scales": (groups, outputs),
        }
        return self._quantized(shapes, rows or range(outputs), columns or range(inputs))

    def ignore(self, name: str) -> None:
        """Marks a tensor as unused on purpose, so that the dry run does not report it."""

    def _quantized(self, shapes: GemmShapes, rows: Indices, columns: range) -> Quantized:
        qweight, qzeros, scales = (self._mapped(name, shape) for name, shape in shapes.items())
        groups = slice(columns.start // self.group_size, columns.stop // self.group_size)
        # A word packs eight outputs. Read the whole words that cover `rows`, and then select.
        first, end = min(rows) // 8, max(rows) // 8 + 1
        covering = Quantized.from_gemm(
            qweight[columns.start : columns.stop, first:end],
            qzeros[groups, first:end],
            scales[groups, 8 * first : 8 * end],
        )
        return covering[_index(rows, origin=8 * first)]

    def _mapped(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if fault := self._fault_in(name, shape):
            raise StartupError(f"The model's {fault}.")
        return self.stored[name].mapped()

    def _fault_in(self, name: str, shape: tuple[int, ...]) -> str | None:
        if (stored := self.stored.get(name)) is None:
            return f"{name} is missing"
        if stored.shape != shape:
            return f"{name} is {list(stored.shape)}, but its config implies {list(shape)}"
        is_packed = name.endswith((".qweight", ".qzeros"))
        if is_packed and stored.dtype != torch.int32:
            return f"{name} holds {stored.dtype}, not int32"
        if not is_packed and not stored.dtype.is_floating_point:
            return f"{name} holds {stored.dtype}, not floats"
        return None


def has_packed_layers(names: Iterable[str]) -> bool:
    return any(name.endswith(".qweight") for name in names)


def _index(rows: Indices, origin: int = 0) -> slice | Tensor:
    if isinstance(rows, range):
        return slice(rows.start - origin, rows.stop - origin)
    return torch.tensor(rows) - origin


def with_progress(items: Sequence[T], what: str) -> Iterator[T]:
    """Yields `items` and logs progress. Other tiers' output would break a progress bar."""
    log.info("Loading %d %s", len(items), what)
    reported = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported > _PROGRESS_EVERY_S:
            log.info("Loaded %d of %d %s", done, len(items), what)
            reported = time.monotonic()
        yield item
