"""The fused tower must be about as close to float32 as the unfused one, with mixed sizes."""

import gc

import torch
from torch import Tensor

from benchmarks.gpu_report.drivers import towers
from benchmarks.gpu_report.job import Run
from tandem_compute.ops import Ops
from tandem_compute.reference import ReferenceOps
from tandem_encoder.families.common.modules import FusedOps

# The two round at different places, so their errors are of one size but are not equal.
_TIMES_THE_UNFUSED_ERROR = 2
_ONE_TOKEN = 28, 28


def main(run: Run) -> None:
    sizes = run.sizes
    units = [towers.noise(sizes.clip, 2), towers.noise(sizes.photo), towers.noise(_ONE_TOKEN)]

    def rows_of(ops: Ops, dtype: str, *, is_batched: bool) -> Tensor:
        gc.collect()
        torch.cuda.empty_cache()
        runner = towers.load(run, ops, dtype)
        outputs = runner(units) if is_batched else [runner([unit])[0] for unit in units]
        return torch.cat(outputs).flatten(1).float()

    exact = rows_of(ReferenceOps(), "float32", is_batched=False)
    unfused = _error(rows_of(ReferenceOps(), sizes.dtype, is_batched=False), exact)
    fused = _error(rows_of(FusedOps(), sizes.dtype, is_batched=True), exact)
    cells = {"Unfused, one picture a call": f"{unfused:.1e}", "Fused, in one call": f"{fused:.1e}"}
    run.row("Error", run.model, cells)
    run.check(
        "The fused tower matches the unfused one", fused <= _TIMES_THE_UNFUSED_ERROR * unfused
    )


def _error(rows: Tensor, exact: Tensor) -> float:
    """A NaN stays a NaN, and fails the check."""
    return float(((rows - exact).norm(dim=1) / exact.norm(dim=1)).max())
