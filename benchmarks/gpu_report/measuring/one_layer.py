"""Times one layer's attention and products, on each side of the decoder's kernel switches."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.measuring import speed_table, timing
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import Activation, Batch, DeltaShape, LayerCache
from tandem_decoder.model.architecture import Architecture
from tests.support.kernels import gated_delta
from tests.support.kernels.operands import batch_of
from tests.support.models.random_decoders import RandomWeights, extents_of


@torch.inference_mode()
def time_attention(run: Run, arch: Architecture, sequences: int, new: int) -> None:
    """Tandem's times include RoPE and the paged cache. torch's own time has neither."""
    length, dtype = run.sizes.context, getattr(torch, run.sizes.dtype)
    random = partial(torch.randn, dtype=dtype, device=run.device)
    extents = extents_of([range(length - new, length)] * sequences, length)
    blocks = extents[-1].blocks[-1] + 1
    cache = LayerCache.allocate(
        blocks, arch.kv_heads, arch.head_dim, dtype, torch.device(run.device)
    )
    cache.keys.normal_()
    cache.values.normal_()
    angles = torch.rand(sequences * new, len(arch.rope.axes))
    batch = Batch.of(extents, angles.cos(), angles.sin())
    widths = [heads * arch.head_dim for heads in (arch.heads, arch.kv_heads, arch.kv_heads)]
    parts = random(len(angles), sum(widths)).split(widths, 1)

    ways = {"Tandem": _ops(run)}
    if new > 1 and run.sizes.has_flash:
        ways["--flash-prefill"] = _ops(run, flash_prefill=True)
    work = {
        way: partial(ops.attention, *parts, cache, ops.place(batch)) for way, ops in ways.items()
    }
    # Some of torch's fast kernels do not support GQA, so pass shapes that need none.
    heads, queries = (arch.kv_heads, arch.heads // arch.kv_heads) if new == 1 else (arch.heads, new)
    dense = [random(sequences, heads, rows, arch.head_dim) for rows in (queries, length, length)]
    work["torch"] = partial(scaled_dot_product_attention, *dense, is_causal=new > 1)
    cells = {f"{way}, µs": 1e6 * timing.device_s(run, call) for way, call in work.items()}
    name = speed_table.decode(sequences) if new == 1 else speed_table.PREFILL
    run.timed_row("One layer's attention", name, cells)


@torch.inference_mode()
def time_products(run: Run, arch: Architecture, name: str, group_size: int) -> None:
    """Times a layer's four products in turn, so that their weights cannot all stay in L2."""
    dtype, attended = getattr(torch, run.sizes.dtype), arch.heads * arch.head_dim
    weights = RandomWeights(dtype, run.device, group_size)
    shapes = [
        (attended + 2 * arch.kv_heads * arch.head_dim, arch.width, Activation.IDENTITY),
        (arch.width, attended, Activation.IDENTITY),
        (2 * arch.mlp_width, arch.width, Activation.SWIGLU),
        (arch.width, arch.mlp_width, Activation.IDENTITY),
    ]
    for way, max_triton_rows in ("Triton", max(run.sizes.product_rows)), ("cuBLAS", 0):
        ops = _ops(run, max_triton_rows=max_triton_rows)
        layers = [
            ops.linear(weights.matrix(".layers.", outputs, inputs), None, activation, rounds=True)
            for outputs, inputs, activation in shapes
        ]
        for rows in run.sizes.product_rows:
            calls = [
                partial(layer, torch.randn(rows, inputs, dtype=dtype, device=run.device))
                for layer, (_, inputs, _) in zip(layers, shapes, strict=True)
            ]
            seconds = timing.device_s(run, lambda calls=calls: [call() for call in calls])
            run.timed_row(
                "One layer's products", f"{name}, {rows} rows", {f"{way}, µs": 1e6 * seconds}
            )


@torch.inference_mode()
def time_gated_delta(run: Run, sequences: int, new: int) -> None:
    ops, dtype, shape = (
        _ops(run),
        getattr(torch, run.sizes.dtype),
        DeltaShape(*run.sizes.delta_shape),
    )
    cache = gated_delta.poisoned_states(shape, ops.device, sequences)
    cache.matrices.zero_()
    cache.history.zero_()
    forward = gated_delta.forward_of(ops, gated_delta.random_layer(shape, ops.device), cache, dtype)
    x = torch.randn(sequences * new, sum(gated_delta.widths_of(shape))).to(ops.device, dtype)
    batch = batch_of([gated_delta.extent(1, 1 + new, slot) for slot in range(sequences)], 8)
    seconds = timing.device_s(run, partial(forward, x, ops.place(batch)))
    name = speed_table.decode(sequences) if new == 1 else speed_table.PREFILL
    run.timed_row("One gated-delta layer of Qwen3.5-27B", name, {"µs": 1e6 * seconds})


def _ops(run: Run, **switches: int) -> TritonOps:
    dtype = getattr(torch, run.sizes.dtype)
    return TritonOps(torch.device(run.device), dtype, deterministic=False, **switches)
