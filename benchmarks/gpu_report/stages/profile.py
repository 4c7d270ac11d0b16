"""Profiles the real engine and tower: where the GPU's time goes, and how much of it is idle."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity

from benchmarks.gpu_report import speed_table, timing
from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.stepped_engine import SteppedEngine
from tandem_compute.devices import Hardware
from tandem_compute.loading.weights import Weights
from tandem_compute.ops import Batch, LayerCache
from tandem_compute.reference import ReferenceOps
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.sampling_pb2 import Sampling
from tandem_decoder.model.transformer import Transformer
from tandem_encoder.families.registry import family_of
from tandem_encoder.tower import loading
from tests.support.models.random_decoders import extents_of

_LISTED_KERNELS = 8
_GREEDY = Sampling(temperature=0)
_SAMPLED = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.05)


def main(run: Run) -> None:
    with run.part(speed_table.TOWER):
        _profile(run, speed_table.TOWER, _tower(run))
    torch.cuda.empty_cache()

    engine, sizes = SteppedEngine(run), run.sizes
    with run.part(speed_table.PREFILL):
        _profile(run, speed_table.PREFILL, partial(engine.prefill, sizes.context))
    cases = [(speed_table.decode(batch), batch, _GREEDY) for batch in sizes.timed_batches]
    cases.append((f"{cases[-1][0]}, sampled with a penalty", cases[-1][1], _SAMPLED))
    for name, batch, sampling in cases:
        with run.part(name), engine.decoding(batch, sizes.context, sampling):
            _profile(run, name, engine.step)
    for batch in sizes.timed_batches:
        with run.part(f"Attention at batch {batch}"):
            _time_attention(run, engine.model, batch, 1)
    with run.part("Attention in a prefill"):
        _time_attention(run, engine.model, 1, sizes.context)


def _tower(run: Run) -> Callable[[], object]:
    checkpoint, hardware = Checkpoint(run.checkpoint), Hardware.choose(run.device, run.sizes.dtype)
    runner = loading.load_tower(
        family_of(checkpoint),
        Weights(checkpoint, hardware.dtype),
        hardware,
        ReferenceOps(),
        cache_bytes=0,
        deterministic=run.options.is_deterministic,
    )
    width, height = run.sizes.photo
    pixels = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    return lambda: runner([pixels])


def _profile(run: Run, name: str, work: Callable[[], object]) -> None:
    """The profiler slows the host, so the wall time is measured in separate calls."""
    repeats = run.sizes.repeats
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


@torch.inference_mode()
def _time_attention(run: Run, model: Transformer, sequences: int, new: int) -> None:
    """Times one layer's attention against torch's. Tandem's includes RoPE and the paged cache."""
    arch, ops, length = model.arch, model.ops, run.sizes.context
    dtype, heads = getattr(torch, run.sizes.dtype), (arch.heads, arch.kv_heads, arch.kv_heads)
    extents = extents_of([range(length - new, length)] * sequences, length)
    blocks = extents[-1].blocks[-1] + 1
    cache = LayerCache.allocate(blocks, arch.kv_heads, arch.head_dim, dtype, ops.device)
    cache.keys.normal_()
    cache.values.normal_()
    angles = torch.rand(sequences * new, len(arch.rope.axes))
    batch = ops.place(Batch.of(extents, angles.cos(), angles.sin()))
    qkv = torch.randn(len(angles), sum(heads) * arch.head_dim, device=ops.device)
    parts = qkv.split([count * arch.head_dim for count in heads], 1)
    ours_s = timing.device_s(run, lambda: ops.attention(*parts, cache, batch))

    # Some of torch's fast kernels do not support GQA, so pass shapes that need none.
    count, queries = (arch.kv_heads, arch.heads // arch.kv_heads) if new == 1 else (arch.heads, new)
    dense = [
        torch.randn(sequences, count, tokens, arch.head_dim, dtype=dtype, device=ops.device)
        for tokens in (queries, length, length)
    ]
    torchs_s = timing.device_s(run, lambda: scaled_dot_product_attention(*dense, is_causal=new > 1))
    name = speed_table.decode(sequences) if new == 1 else speed_table.PREFILL
    cells = {"Tandem, µs": 1e6 * ours_s, "torch, µs": 1e6 * torchs_s}
    run.timed_row("One layer's attention", name, cells)
