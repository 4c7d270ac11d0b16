"""Decode steps as CUDA graphs, which spare the host a launch for each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem_compute.gpu.batches import BUCKETS, PlacedBatch, Sections
from tandem_compute.ops import Batch, Forward

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]  # From a step over fixed buffers to its replay.

# 8 MB, for the block tables of 30 million tokens. A batch with more runs without a graph.
_BUFFER_ENTRIES = 1 << 21


class CudaCapture:
    """Its graphs share their memory, since only one runs at a time."""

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
            # By default, another thread that pinned memory meanwhile would break the capture.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Replayed:
    """`forward`, captured the first time that a decode-only batch falls in each bucket.

    Only the batch decides what is captured, so ranks that run collectives stay in step.
    """

    def __init__(self, forward: Forward, capture: Capture, device: torch.device) -> None:
        self._forward, self._capture = forward, capture
        self._buffer = torch.zeros(_BUFFER_ENTRIES, dtype=torch.int32, device=device)
        self._inputs: dict[torch.Size, Tensor] = {}
        self._replays: dict[tuple[Sections, torch.Size], Step] = {}

    @torch.inference_mode()
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if not isinstance(batch, PlacedBatch):
            batch = PlacedBatch.on(self._buffer.device, batch)
        sections, rows, row_shape = batch.sections, len(x), x.shape[1:]
        if sections.prefills or rows > BUCKETS[-1] or len(batch.buffer) > len(self._buffer):
            return self._forward(x, batch)

        if row_shape not in self._inputs:
            self._inputs[row_shape] = x.new_zeros(BUCKETS[-1], *row_shape)
        padded = self._inputs[row_shape].narrow(0, 0, sections.rows)
        if rows < sections.rows:
            padded.zero_()  # Rows left from another step would each call up experts of their own.
        padded.narrow(0, 0, rows).copy_(x)
        self._buffer.narrow(0, 0, len(batch.buffer)).copy_(batch.buffer)
        if (sections, row_shape) not in self._replays:
            fixed = PlacedBatch.within(self._buffer, sections, (1,) * sections.rows)
            # From a copy, as the step runs more than once and `forward` may write to its input.
            replay = self._capture(lambda: self._forward(padded.clone(), fixed))
            self._replays[sections, row_shape] = replay
        return self._replays[sections, row_shape]().narrow(0, 0, rows)
