"""A batch on the device: one buffer, sent in one copy that the host does not wait for."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from tandem_compute.gpu.card import round_up
from tandem_compute.ops import Batch

# The row counts that decode-only batches are padded to, so that a few graphs serve them all.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
SPAN_ROWS = 128
NO_SLOT = -1
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is no multiple of 16 bytes.


@dataclass(frozen=True, slots=True)
class Sections:
    """How a batch's tensors follow each other in its buffer. The block tables come last."""

    rows: int  # With padding.
    pairs: int
    decodes: int
    prefills: int

    def cut(self, buffer: Tensor) -> list[Tensor]:
        """slots, visible, table_starts, decodes, prefills, cos, sin and tables"""
        starts = self._starts
        parts = [
            buffer.narrow(0, start, size) for start, size in zip(starts, self._sizes, strict=False)
        ]
        angles = [part.view(torch.float32).view(self.rows, self.pairs) for part in parts[5:]]
        return [*parts[:5], *angles, buffer.narrow(0, starts[-1], len(buffer) - starts[-1])]

    @property
    def before_tables(self) -> int:
        return self._starts[-1]

    @property
    def _sizes(self) -> list[int]:
        angles = self.rows * self.pairs
        return [*[self.rows] * 3, 2 * self.decodes, 2 * self.prefills, angles, angles]

    @property
    def _starts(self) -> list[int]:
        return [0, *accumulate(round_up(size, _ALIGNMENT) for size in self._sizes)]


@dataclass(frozen=True, slots=True)
class PlacedBatch(Batch):
    """A span is a first row and an end row, of one sequence. A padding row sees no token."""

    decodes: Tensor  # Spans of sequences that have one row.
    prefills: Tensor  # The other rows, in spans of up to SPAN_ROWS.
    buffer: Tensor
    sections: Sections

    @classmethod
    def on(cls, device: torch.device, batch: Batch) -> Self:
        rows, pairs = batch.cos.shape
        decodes: list[int] = []
        prefills: list[int] = []
        for count, end in zip(batch.row_counts, accumulate(batch.row_counts), strict=True):
            for first in range(end - count, end, SPAN_ROWS):
                (decodes if count == 1 else prefills).extend((first, min(first + SPAN_ROWS, end)))
        padded = rows if prefills else next((size for size in BUCKETS if size >= rows), rows)
        for row in range(rows, padded):
            decodes += row, row + 1
        sections = Sections(padded, pairs, len(decodes) // 2, len(prefills) // 2)

        # A new buffer each time: torch lends pinned memory again only once its copy has ended.
        size = sections.before_tables + len(batch.tables)
        staged = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        targets = sections.cut(staged)
        targets[0].fill_(NO_SLOT)
        spans = (torch.tensor(each, dtype=torch.int32) for each in (decodes, prefills))
        sources = batch.slots, batch.visible, batch.table_starts, *spans, batch.cos, batch.sin
        for target, source in zip(targets, (*sources, batch.tables), strict=True):
            target.narrow(0, 0, len(source)).copy_(source)
        placed = cls.within(staged.to(device, non_blocking=True), sections, batch.row_counts)
        return placed if padded == rows else placed._without_padding()

    @classmethod
    def within(cls, buffer: Tensor, sections: Sections, row_counts: tuple[int, ...]) -> Self:
        slots, visible, table_starts, decodes, prefills, cos, sin, tables = sections.cut(buffer)
        per_row = slots, visible, table_starts
        return cls(*per_row, tables, cos, sin, row_counts, decodes, prefills, buffer, sections)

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
