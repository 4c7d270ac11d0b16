"""Runs decode steps as CUDA graphs, which avoid the host's cost of launching each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem_compute.gpu.batches import BUCKETS, BufferLayout, PlacedBatch
from tandem_compute.ops import Batch, Forward

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]  # Takes a step on fixed buffers, and returns its replay.

# 8 MB, enough for the block tables of 30 million tokens. A larger batch runs eagerly.
_BUFFER_ENTRIES = 1 << 21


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
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class GraphRunner:
    """Runs `forward` from a CUDA graph if the batch is decode-only, and eagerly otherwise.

    Each bucket is captured on first use. That depends only on the batch, so all tensor-parallel
    ranks capture at the same step, and their collectives match.
    """

    def __init__(self, forward: Forward, capture: Capture, device: torch.device) -> None:
        self._forward, self._capture = forward, capture
        self._buffer = torch.zeros(_BUFFER_ENTRIES, dtype=torch.int32, device=device)
        self._inputs: dict[torch.Size, Tensor] = {}
        self._replays: dict[tuple[BufferLayout, torch.Size], Step] = {}

    @torch.inference_mode()
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch, PlacedBatch):
            batch = PlacedBatch.on(self._buffer.device, batch)
        layout, rows, row_shape = batch.layout, len(x), x.shape[1:]
        if layout.prefills or rows > BUCKETS[-1] or len(batch.buffer) > len(self._buffer):
            return self._forward(x, batch)

        if row_shape not in self._inputs:
            self._inputs[row_shape] = x.new_zeros(BUCKETS[-1], *row_shape)
        padded = self._inputs[row_shape].narrow(0, 0, layout.rows)
        if rows < layout.rows:
            padded.zero_()  # Stale padding rows would each be routed to more experts.
        padded.narrow(0, 0, rows).copy_(x)
        self._buffer.narrow(0, 0, len(batch.buffer)).copy_(batch.buffer)
        if (layout, row_shape) not in self._replays:
            fixed = PlacedBatch.from_buffer(self._buffer, layout, (1,) * layout.rows)
            # Clone, because capturing runs the step twice and `forward` may overwrite its input.
            replay = self._capture(lambda: self._forward(padded.clone(), fixed))
            self._replays[layout, row_shape] = replay
        return self._replays[layout, row_shape]().narrow(0, 0, rows)
