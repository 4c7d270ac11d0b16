"""Profiles the real engine and tower: where the GPU's time goes, and how much of it is idle."""

from collections.abc import Callable
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from benchmarks.gpu_report.drivers import towers
from benchmarks.gpu_report.drivers.stepped_engine import SteppedEngine
from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.measuring import one_layer, speed_table, timing
from tandem_compute.ops import Ops
from tandem_compute.reference import ReferenceOps
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_encoder.families.common.modules import FusedOps

_LISTED_KERNELS = 8
_GREEDY = Sampling(temperature=0)
_SAMPLED = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.05)


def main(run: Run) -> None:
    for suffix, ops in ("", FusedOps()), (", with --disable-fused-tower", ReferenceOps()):
        with run.part(speed_table.TOWER + suffix):
            _profile_tower(run, suffix, ops)
        torch.cuda.empty_cache()

    engine, sizes = SteppedEngine(run), run.sizes
    with run.part(speed_table.PREFILL):
        _profile(run, speed_table.PREFILL, partial(engine.prefill, sizes.context))
    cases = [(speed_table.decode(batch), batch, _GREEDY) for batch in sizes.timed_batches]
    # The sampler gives each row one program, so a small batch is its worst case.
    for batch in dict.fromkeys((sizes.timed_batches[0], sizes.timed_batches[-1])):
        cases.append((f"{speed_table.decode(batch)}, sampled with a penalty", batch, _SAMPLED))
    for name, batch, sampling in cases:
        with run.part(name), engine.decoding(batch, sizes.context, sampling):
            _profile(run, name, engine.step, overlaps=True)
    arch = engine.model.arch
    for batch in sizes.timed_batches:
        with run.part(f"Attention at batch {batch}"):
            one_layer.time_attention(run, arch, batch, 1)
    with run.part("Attention in a prefill"):
        one_layer.time_attention(run, arch, 1, sizes.context)
    with run.part("The gated-delta layer"):
        for batch in sizes.timed_batches:
            one_layer.time_gated_delta(run, batch, 1)
        one_layer.time_gated_delta(run, 1, sizes.context)
    for name, group_size in ("16-bit", 1), ("AWQ", min(128, arch.width)):
        with run.part(f"{name} products"):
            one_layer.time_products(run, arch, name, group_size)


def _profile_tower(run: Run, suffix: str, ops: Ops) -> None:
    runner = towers.load(run, ops, run.sizes.dtype)
    photo = [towers.noise(run.sizes.photo)]
    _profile(run, speed_table.TOWER + suffix, partial(runner, photo))
    pairs = [towers.noise(run.sizes.clip, frames=2)] * runner.units_per_call(run.sizes.clip)
    _profile(run, f"The tower, for a full call of frame pairs{suffix}", partial(runner, pairs))


def _profile(run: Run, name: str, work: Callable[[], object], *, overlaps: bool = False) -> None:
    """The profiler slows the host, so the wall time is measured in separate calls."""
    repeats = run.sizes.repeats
    if overlaps:
        whole_ms = 1e3 * timing.overlapped_s(work, 2 * repeats)
        timing.synchronize(run)  # Otherwise the profiler would see a part of the last step.
    else:
        whole_ms = 1e3 * timing.median_s(run, work, repeats)
    activity = ProfilerActivity.CPU if run.is_dry_run else ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profiler:
        for _ in range(repeats):
            work()
        timing.synchronize(run)

    # In a dry run, torch's ops on the CPU stand in for the kernels.
    kind = DeviceType.CPU if run.is_dry_run else DeviceType.CUDA
    total = "self_cpu_time_total" if run.is_dry_run else "self_device_time_total"
    kernels = sorted(
        (getattr(event, total) / 1e3 / repeats, event.count / repeats, event.key)
        for event in profiler.key_averages()
        if event.device_type == kind
    )[::-1]
    if not kernels:
        raise RuntimeError("The profiler saw no kernel. CUPTI may not be allowed on this machine.")
    busy_ms = sum(milliseconds for milliseconds, _, _ in kernels)
    idle = max(0.0, 1 - busy_ms / whole_ms)
    cells = {"Whole, ms": whole_ms, "GPU busy, ms": busy_ms, "GPU idle, %": 100 * idle}
    run.timed_row("Without the gateway", name, cells)
    for rank, (milliseconds, calls, kernel) in enumerate(kernels[:_LISTED_KERNELS], 1):
        cells = {"Kernel": kernel[:90], "Calls": calls, "ms": milliseconds}
        run.timed_row(name, str(rank), cells | {"Of busy, %": 100 * milliseconds / busy_ms})
