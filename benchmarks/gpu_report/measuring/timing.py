"""Times work on a GPU, which runs asynchronously."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch

from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.measuring.floors import Rates
from tandem_compute.gpu.graphs import CudaCapture


def synchronize(run: Run) -> None:
    if not run.is_dry_run:
        torch.cuda.synchronize()


def median_s(run: Run, work: Callable[[], object], repeats: int) -> float:
    """The first call is not counted, as it may compile kernels."""
    times = []
    for _ in range(1 + repeats):
        synchronize(run)
        started_at = time.perf_counter()
        work()
        synchronize(run)
        times.append(time.perf_counter() - started_at)
    return statistics.median(times[1:])


def overlapped_s(step: Callable[[], object], repeats: int) -> float:
    """The median time of an engine's step, which waits only for the step before it.

    A synchronization between steps would add the host's time to the GPU's. The first step is not
    counted, because it has no step to wait for.
    """
    ends = []
    for _ in range(1 + repeats):
        step()
        ends.append(time.perf_counter())
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def device_s(run: Run, work: Callable[[], object]) -> float:
    """GPU time for one call. It replays many calls as a CUDA graph, to exclude launch overhead."""
    return _mean_s(run, work, as_graph=not run.is_dry_run)


def measure_rates(run: Run) -> Rates:
    """Measures bandwidth and FLOP/s on random values, because a GPU multiplies zeros faster."""
    source, target = torch.randn(2, run.sizes.copied_bytes // 4, device=run.device)
    side, dtype = run.sizes.product_side, getattr(torch, run.sizes.dtype)
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=run.device)

    # No CUDA graphs, so that a bug there cannot break the floors. Each call is long enough.
    copying = 2 * source.nbytes / _mean_s(run, lambda: target.copy_(source))
    reading = source.nbytes / _mean_s(run, source.sum)
    multiplying = 2 * side**3 / _mean_s(run, lambda: torch.mm(left, right.T, out=product))
    return Rates(max(copying, reading), multiplying)


def _mean_s(run: Run, work: Callable[[], object], *, as_graph: bool = False) -> float:
    calls = 2 * run.sizes.repeats

    def many() -> None:
        for _ in range(calls):
            work()

    timed = CudaCapture(torch.device(run.device))(many) if as_graph else many
    return median_s(run, timed, run.sizes.repeats) / calls
