"""Uploads a batch's attention metadata to the GPU, as one buffer in one asynchronous copy."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tandem_compute.gpu.attention import spans
from tandem_compute.gpu.attention.spans import EXTRA_SPLITS, MAX_SPLITS, SPAN_FIELDS
from tandem_compute.gpu.device import round_up
from tandem_compute.ops import STATE_FIELDS, Batch
from tandem_core.model.state_slots import NO_STATE

NO_SLOT = -1
# Flash attention reads a copy of the context, in a buffer of this fixed size.
MAX_FLASH_TOKENS = 32768
_ALIGNMENT = 4  # In int32s. Triton recompiles a kernel if a pointer is not 16-byte aligned.


class BufferLayout(NamedTuple):
    """Decides the size and place of each tensor in a batch's buffer, and every kernel's grid."""

    rows: int  # With padding.
    pairs: int
    has_prefills: bool
    uses_flash: bool
    has_states: bool = False


@dataclass(frozen=True, slots=True)
class PlacedBatch(Batch):
    """A Batch on the GPU, with the lists of spans that spans.py describes.

    A padding row has no cache slot, and attends to no token. `row_counts` is empty, because one
    CUDA graph serves all batches of a layout. For the same reason `states` begins with a line that
    holds the number of sequences.
    """

    decodes: Tensor
    splits: Tensor
    prefills: Tensor
    # The sequence that flash attention computes: its first row, its end row, 0 and its context.
    flash: Tensor
    layout: BufferLayout
    # Only with states. [rows] The index of the row's sequence, or -1 for padding.
    sequence_of: Tensor | None = None

    @classmethod
    def on(cls, device: torch.device, batch: Batch, *, prefers_flash: bool = False) -> Self:
        """Uploads a batch without padding."""
        rows, pairs = batch.cos.shape
        has_prefills = rows > batch.sequences
        uses_flash, has_states = has_prefills and prefers_flash, batch.states is not None
        layout = BufferLayout(rows, pairs, has_prefills, uses_flash, has_states)
        return cls.from_buffer(pack(batch, layout, device).to(device, non_blocking=True), layout)

    @classmethod
    def from_buffer(cls, buffer: Tensor, layout: BufferLayout) -> Self:
        parts = {name: buffer[place] for name, place in _places(layout).items()}
        for name in ("cos", "sin"):
            parts[name] = parts[name].view(torch.float32).view(layout.rows, layout.pairs)
        return cls(**parts, row_counts=(), layout=layout)


def tables_offset(layout: BufferLayout) -> int:
    return int(_places(layout)["tables"].start)


def pack(
    batch: Batch, layout: BufferLayout, device: torch.device, *, advances_states: bool = True
) -> Tensor:
    """Returns the contents of the batch's buffer, on the host."""
    places, offset = _places(layout), tables_offset(layout)
    tables = batch.tables.numpy()
    # Allocate on every call. torch reuses pinned memory only after its copy has finished.
    packed = torch.empty(offset + len(tables), dtype=torch.int32, pin_memory=device.type == "cuda")
    buffer = packed.numpy()
    buffer[:offset], buffer[offset:] = 0, tables
    parts = {name: buffer[place] for name, place in places.items()}
    parts["slots"].fill(NO_SLOT)
    for name in ("slots", "visible", "table_starts", "cos", "sin"):
        values = getattr(batch, name).numpy().reshape(-1)
        target = parts[name].view(np.float32) if name in ("cos", "sin") else parts[name]
        target[: len(values)] = values
    if layout.has_states:
        parts["sequence_of"].fill(-1)
        parts["saves"].fill(NO_STATE)
    if advances_states and batch.states is not None and batch.saves is not None:
        lines, rows = parts["states"].reshape(-1, STATE_FIELDS), len(batch.saves)
        lines[0, 0], lines[1 : 1 + batch.sequences] = batch.sequences, batch.states.numpy()
        parts["saves"][:rows] = batch.saves.numpy()
        parts["sequence_of"][:rows] = np.arange(batch.sequences).repeat(batch.row_counts)

    # Padding rows get spans too, so that attention writes zeros for them.
    padding = layout.rows - len(batch.slots)
    counts = np.array(batch.row_counts + ((padding,) if layout.has_prefills else (1,) * padding))
    end_rows, visible = counts.cumsum(), parts["visible"]
    first_rows, is_prefill = end_rows - counts, counts > 1
    if layout.uses_flash:
        longest = counts[: batch.sequences].argmax()
        context = visible[end_rows[longest] - 1]
        if is_prefill[longest] and context <= MAX_FLASH_TOKENS:
            parts["flash"][:] = first_rows[longest], end_rows[longest], 0, context
            is_prefill[longest] = False
    if layout.has_prefills:
        spans.write_prefills(parts["prefills"], first_rows[is_prefill], end_rows[is_prefill])
    decode_rows = first_rows[counts == 1]
    spans.write_decodes(parts["decodes"], parts["splits"], decode_rows, visible[decode_rows])
    return packed


@cache
def _places(layout: BufferLayout) -> dict[str, slice]:
    """The block tables are last, because only their size varies within a layout."""
    rows = layout.rows
    sizes = {
        "slots": rows,
        "visible": rows,
        "table_starts": rows,
        "cos": rows * layout.pairs,
        "sin": rows * layout.pairs,
        "decodes": SPAN_FIELDS * (1 + rows),
        "splits": SPAN_FIELDS * (1 + min(rows * MAX_SPLITS, rows + EXTRA_SPLITS)),
        "prefills": SPAN_FIELDS * (1 + rows // 2),
        "flash": 4,
    }
    if layout.has_states:
        sizes |= {"states": STATE_FIELDS * (1 + rows), "saves": rows, "sequence_of": rows}
    places, start = {}, 0
    for name, size in sizes.items():
        places[name] = slice(start, start + size)
        start += round_up(size, _ALIGNMENT)
    return places | {"tables": slice(start, None)}
