"""Runs steps as CUDA graphs, which avoid the host's cost of launching each kernel."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tandem_compute.gpu.attention.batches import BufferLayout, PlacedBatch, pack, tables_offset
from tandem_compute.gpu.device import next_power_of_two, round_up
from tandem_compute.ops import Batch, Forward

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]  # Takes a step on fixed buffers, and returns its replay.

# Decode-only batches are padded to one of these sizes, so that a few CUDA graphs serve them all.
DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# 8 MB, enough for the block tables of 30 million tokens. A larger batch runs eagerly.
_TABLE_ENTRIES = 1 << 21


def mixed_bucket(rows: int) -> int:
    """The padded size of any other batch. It adds under 64 rows, or under an eighth of them.

    Padding costs little in a small step, because reading the weights takes most of its time.
    """
    power = next_power_of_two(rows)
    return max(power, 16) if power <= 64 else round_up(rows, max(power // 16, 64))


class CudaCapture:
    """Captures CUDA graphs. They share one memory pool, because only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            # Compiling kernels and setting up cuBLAS or NCCL cannot be captured, so run once first.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()
            torch.cuda.current_stream().wait_stream(self._stream)
            # In the default mode, the capture would fail if another thread pinned memory.
            capturing = torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            )
            with _gc_disabled(), capturing:
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """A collection could destroy an unused graph, and that makes a capture fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Buffers(NamedTuple):
    batch: Tensor
    # [planes, rows, width]. A step's result replaces the first plane, so a graph owns no memory.
    planes: Tensor


class GraphRunner:
    """Pads each batch to a bucket, and runs `forward` from that bucket's CUDA graph.

    Each bucket is captured on first use. That depends only on the batch, so all tensor-parallel
    ranks capture at the same step, and their collectives match. If the largest bucket is first,
    all graphs share its buffers.
    """

    def __init__(
        self, forward: Forward, capture: Capture, deeper_planes: int, *, prefers_flash: bool
    ) -> None:
        self._forward, self._capture = forward, capture
        self._deeper_planes, self._prefers_flash = deeper_planes, prefers_flash
        self._largest: _Buffers | None = None
        self._graphs: dict[BufferLayout, tuple[_Buffers, Step]] = {}

    @torch.inference_mode()
    def __call__(self, x: Tensor, batch: Batch, *deeper_planes: Tensor) -> Tensor:
        layout, rows = self._layout_of(batch, has_planes=bool(deeper_planes)), len(x)
        packed = pack(batch, layout, x.device)
        if len(batch.tables) > _TABLE_ENTRIES:
            buffers = self._allocate(x, layout, len(batch.tables))
            step = self._step_on(buffers, layout)
        else:
            if layout not in self._graphs:
                self._graphs[layout] = self._captured(x, layout, batch)
            buffers, step = self._graphs[layout]

        # These copies are in stream order, so they start after the step before has finished.
        buffers.batch[: len(packed)].copy_(packed, non_blocking=True)
        if rows < layout.rows or len(deeper_planes) < self._planes_of(layout) - 1:
            buffers.planes[:, : layout.rows].zero_()  # Stale rows would be routed to more experts.
        for index, plane in enumerate((x, *deeper_planes)):
            buffers.planes[index, :rows].copy_(plane)
        return step()[:rows]

    def _layout_of(self, batch: Batch, *, has_planes: bool) -> BufferLayout:
        rows, pairs = batch.cos.shape
        has_states = batch.states is not None
        if has_planes or rows > min(batch.sequences, DECODE_BUCKETS[-1]):
            return BufferLayout(mixed_bucket(rows), pairs, True, self._prefers_flash, has_states)
        bucket = next(size for size in DECODE_BUCKETS if size >= rows)
        return BufferLayout(
            bucket, pairs, has_prefills=False, uses_flash=False, has_states=has_states
        )

    def _planes_of(self, layout: BufferLayout) -> int:
        """A prompt without media gets planes of zeros, so that it needs no graphs of its own."""
        return 1 + self._deeper_planes if layout.has_prefills else 1

    def _captured(self, x: Tensor, layout: BufferLayout, batch: Batch) -> tuple[_Buffers, Step]:
        if self._largest is None or self._largest.planes.shape[1] < layout.rows:
            self._largest = self._allocate(x, layout, _TABLE_ENTRIES)
        buffers = self._largest
        # Capturing runs the step. It writes this batch's cache slots, which the replay overwrites.
        # But a state would take the batch's tokens twice.
        packed = pack(batch, layout, x.device, advances_states=False)
        buffers.batch[: len(packed)].copy_(packed, non_blocking=True)
        return buffers, self._capture(self._step_on(buffers, layout))

    def _allocate(self, x: Tensor, layout: BufferLayout, table_entries: int) -> _Buffers:
        return _Buffers(
            x.new_zeros(tables_offset(layout) + table_entries, dtype=torch.int32),
            x.new_zeros(1 + self._deeper_planes, layout.rows, x.shape[1]),
        )

    def _step_on(self, buffers: _Buffers, layout: BufferLayout) -> Step:
        forward, batch = self._forward, PlacedBatch.from_buffer(buffers.batch, layout)
        x, *deeper_planes = buffers.planes[: self._planes_of(layout), : layout.rows]
        return lambda: x.copy_(forward(x, batch, *deeper_planes))
