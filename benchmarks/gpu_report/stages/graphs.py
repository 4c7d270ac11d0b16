"""A replayed step must give the bits of the same step launched kernel by kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.gpu_report.drivers.steps import Steps
from benchmarks.gpu_report.job import Run
from tandem_compute.gpu.graphs import DECODE_BUCKETS, GraphRunner, Step
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import Batch, Extent, Forward


@torch.inference_mode()
def main(run: Run) -> None:
    _check(run, "Graphs give the bits of eager steps", run.sizes.checked_batches)
    if run.sizes.has_flash:
        _check(run, "Graphs with flash attention do too", [], flash_prefill=True)


def _check(run: Run, name: str, batches: Sequence[int], **switches: bool) -> None:
    dtype, sizes = getattr(torch, run.sizes.dtype), run.sizes
    ops = ComparingOps(torch.device(run.device), dtype, deterministic=False, **switches)
    steps = Steps(run, ops, layers=1)
    steps.compute_prompt(dtype)

    def gap(extents: list[Extent]) -> Tensor:
        steps.run(extents)
        return ops.last_gap

    # The largest first, as in a server, so that all graphs share memory as they do there.
    gaps = {}
    # The first round captures each graph. The second replays it on new inputs, after the others.
    for generated in (0, 1):
        for rows in (sizes.step_tokens - 5, sizes.step_tokens // 8):
            prefill = steps.of_prompt(sizes.context - rows, sizes.context)
            found = gap([*steps.decodes(3, generated), prefill])
            gaps.setdefault(f"a prefill of {rows}", []).append(found)
        for batch in sorted(batches, reverse=True):
            # The smallest batch that is padded to this one.
            fewest = 1 + max((size for size in DECODE_BUCKETS if size < batch), default=0)
            found = [gap(steps.decodes(rows, generated)) for rows in (fewest, batch)]
            gaps.setdefault(f"batch {batch}", []).extend(found)
    largest = {case: float(torch.stack(found).max()) for case, found in gaps.items()}
    faults = [f"In {case} they differ by {gap:.1e}." for case, gap in largest.items() if gap != 0]
    detail = " ".join(faults) or f"Checked {', '.join(largest)}"
    run.check(name, not faults, detail)


class ComparingOps(TritonOps):
    """Runs each step from a graph and eagerly. Both are padded, as cuBLAS's bits depend on rows."""

    last_gap: Tensor

    def compile(self, forward: Forward, deeper_planes: int = 0) -> Forward:
        eager, simulated = (
            GraphRunner(forward, _no_capture, deeper_planes, prefers_flash=self._flash_prefill)
            for _ in range(2)
        )
        is_gpu = self.device.type == "cuda"
        replayed = super().compile(forward, deeper_planes) if is_gpu else simulated

        def both(x: Tensor, batch: Batch, *planes: Tensor) -> Tensor:
            # The graph runs first, so that it cannot rely on the cache that the eager step writes.
            result = replayed(x, batch, *planes)
            self.last_gap = (result - eager(x, batch, *planes)).abs().max()
            return result

        return both


def _no_capture(step: Step) -> Step:
    return step
