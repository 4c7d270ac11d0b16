"""Uploads a batch's attention metadata to the GPU, as one buffer in one asynchronous copy."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from tandem_compute.gpu.device import round_up
from tandem_compute.ops import Batch

# Decode-only batches are padded to one of these sizes, so that a few CUDA graphs serve them all.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
SPAN_ROWS = 128
NO_SLOT = -1
_ALIGNMENT = 4  # In int32s. Triton recompiles a kernel if a pointer is not 16-byte aligned.


@dataclass(frozen=True, slots=True)
class BufferLayout:
    """The order and sizes of a batch's tensors in its int32 buffer. The block tables are last."""

    rows: int  # With padding.
    pairs: int
    decodes: int
    prefills: int

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Returns views of slots, visible, table_starts, decodes, prefills, cos, sin and tables."""
        starts = self._starts
        parts = [
            buffer.narrow(0, start, size) for start, size in zip(starts, self._sizes, strict=False)
        ]
        angles = [part.view(torch.float32).view(self.rows, self.pairs) for part in parts[5:]]
        return [*parts[:5], *angles, buffer.narrow(0, starts[-1], len(buffer) - starts[-1])]

    @property
    def tables_offset(self) -> int:
        return self._starts[-1]

    @property
    def _sizes(self) -> list[int]:
        rows, angles = self.rows, self.rows * self.pairs
        return [rows, rows, rows, 2 * self.decodes, 2 * self.prefills, angles, angles]

    @property
    def _starts(self) -> list[int]:
        return [0, *accumulate(round_up(size, _ALIGNMENT) for size in self._sizes)]


@dataclass(frozen=True, slots=True)
class PlacedBatch(Batch):
    """A Batch on the GPU. A span is a (first row, end row) pair within one sequence.

    A padding row has no cache slot, and attends to no token.
    """

    decodes: Tensor  # The spans of the sequences that have one row.
    prefills: Tensor  # The other rows, in spans of up to SPAN_ROWS.
    buffer: Tensor
    layout: BufferLayout

    @classmethod
    def on(cls, device: torch.device, batch: Batch) -> Self:
        rows, pairs = batch.cos.shape
        decodes: list[int] = []
        prefills: list[int] = []
        for count, end in zip(batch.row_counts, accumulate(batch.row_counts), strict=True):
            target_spans = decodes if count == 1 else prefills
            for first in range(end - count, end, SPAN_ROWS):
                target_spans += first, min(first + SPAN_ROWS, end)
        padded = rows if prefills else next((size for size in BUCKETS if size >= rows), rows)
        for row in range(rows, padded):
            decodes += row, row + 1
        layout = BufferLayout(padded, pairs, len(decodes) // 2, len(prefills) // 2)

        # Allocate on every call. torch reuses pinned memory only after its copy has finished.
        size = layout.tables_offset + len(batch.tables)
        host_buffer = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        targets = layout.views(host_buffer)
        targets[0].fill_(NO_SLOT)
        spans = (torch.tensor(each, dtype=torch.int32) for each in (decodes, prefills))
        sources = batch.slots, batch.visible, batch.table_starts, *spans, batch.cos, batch.sin
        for target, source in zip(targets, (*sources, batch.tables), strict=True):
            target.narrow(0, 0, len(source)).copy_(source)
        buffer = host_buffer.to(device, non_blocking=True)
        placed = cls.from_buffer(buffer, layout, batch.row_counts)
        return placed if padded == rows else placed._without_padding()

    @classmethod
    def from_buffer(cls, buffer: Tensor, layout: BufferLayout, row_counts: tuple[int, ...]) -> Self:
        slots, visible, table_starts, decodes, prefills, cos, sin, tables = layout.views(buffer)
        per_row = slots, visible, table_starts
        return cls(*per_row, tables, cos, sin, row_counts, decodes, prefills, buffer, layout)

    def _without_padding(self) -> Self:
        rows = self.sequences
        return replace(
            self,
            slots=self.slots.narrow(0, 0, rows),
            visible=self.visible.narrow(0, 0, rows),
            table_starts=self.table_starts.narrow(0, 0, rows),
            cos=self.cos.narrow(0, 0, rows),
            sin=self.sin.narrow(0, 0, rows),
            decodes=self.decodes.narrow(0, 0, 2 * rows),
        )
