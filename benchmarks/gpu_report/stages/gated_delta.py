"""Checks the gated-delta layer in the shape of Qwen3.5-27B. It needs no checkpoint."""

import torch

from benchmarks.gpu_report.job import Run
from benchmarks.gpu_report.stages.kernels import Errors
from tandem_compute.gpu.graphs import CudaCapture, GraphRunner
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.ops import DeltaShape
from tandem_compute.reference import ReferenceOps
from tests.support.kernels.gated_delta import extent, mixed_steps, run_steps, same_bits, through

_STATE_TOLERANCE = 1e-4  # The state is in float32, and a GPU's exp is approximate.


@torch.inference_mode()
def main(run: Run) -> None:
    dtype, device = getattr(torch, run.sizes.dtype), torch.device(run.device)
    ops = TritonOps(device, dtype, deterministic=False)
    shape, length = DeltaShape(*run.sizes.delta_shape), run.sizes.step_tokens // 4
    steps = mixed_steps(length)

    ours = run_steps(ops, shape, steps, dtype)
    theirs = run_steps(ReferenceOps(), shape, steps, rounding=dtype)
    # The history is a copy of the convolution's last inputs, so it must be exact.
    limits = {"Rows": 2 * torch.finfo(dtype).eps, "States": _STATE_TOLERANCE, "Histories": 0}
    for (name, limit), result, expected in zip(limits.items(), ours, theirs, strict=True):
        errors, written = Errors(limit), expected.flatten(1).isfinite().all(1)
        errors.add(result.flatten(1)[written], expected.flatten(1)[written])
        run.row("Result", name, {"Limit": f"{limit:.1e}", "Error": f"{errors.worst:.1e}"})
        run.check(f"{name} match torch", errors.are_tolerable, str(errors))
    # Every slot starts as NaN.
    pairs = zip(ours[1:], theirs[1:], strict=True)
    run.check("No other slot is written", all(torch.equal(a.isnan(), b.isnan()) for a, b in pairs))

    whole = run_steps(ops, shape, [[extent(0, length, 0)]], dtype)
    chunks = (0, 2), (2, length - 1), (length - 1, length)
    chunked = run_steps(ops, shape, [[extent(*chunk, 0)] for chunk in chunks], dtype)
    run.check("Chunks change no bit", same_bits(chunked, whole))

    capture = (lambda step: step) if run.is_dry_run else CudaCapture(device)
    graphs = through(lambda forward: GraphRunner(forward, capture, 0, prefers_flash=False))
    replayed = run_steps(ops, shape, steps, dtype, compiled=graphs)
    run.check("CUDA graphs and padding change no bit", same_bits(replayed, ours))
