"""Runs one layer of a model on the Triton kernels, and compares each op's result with torch's."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.gpu_report.drivers.steps import Steps
from benchmarks.gpu_report.job import Run
from tandem_compute.gpu.ops import TritonOps
from tandem_compute.loading.weights import Weights
from tandem_compute.matrices import Matrix, Quantized
from tandem_compute.ops import Activation, Batch, Forward, LayerCache, Routing
from tandem_compute.reference import ReferenceOps
from tandem_core.model.checkpoint import Checkpoint
from tests.support.kernels.operands import poisoned_cache

_FLOAT32_TOLERANCE = 1e-5  # Only the order of the sums differs.
# If two experts' scores are this close, rounding may decide the routing. Such rows are skipped.
_ROUTING_TIE = 1e-5


@torch.inference_mode()
def main(run: Run) -> None:
    dtype = getattr(torch, run.sizes.dtype)
    # Between them, the modes take each side of every switch. By default, AWQ takes Triton for small
    # batches, and 16-bit weights take cuBLAS.
    is_awq = Weights(Checkpoint(run.checkpoint), run.sizes.dtype).group_size > 1
    modes = {
        "default": {"deterministic": False},
        "deterministic": {"deterministic": True},
        "switched": {
            "deterministic": False,
            "flash_prefill": run.sizes.has_flash,
            "max_triton_rows": 0 if is_awq else max(run.sizes.checked_batches),
        },
    }
    for mode, switches in modes.items():
        with run.part(f"The {mode} kernels run"):
            ours = TritonOps(torch.device(run.device), dtype, **switches)
            _compare(run, mode, ComparedOps(ours, dtype))
        gc.collect()
        torch.cuda.empty_cache()


def _compare(run: Run, mode: str, ops: "ComparedOps") -> None:
    steps, sizes = Steps(run, ops, layers=1), run.sizes
    try:
        # An 8-bit cache changes attention alone, so one batch is enough for it.
        for cache_dtype, batches in (ops.dtype, sizes.checked_batches), (torch.int8, [3]):
            steps.compute_prompt(cache_dtype)
            for batch in batches:
                steps.run(steps.decodes(batch))
            # Prompts of other lengths take other tiles. These run beside decode rows.
            rows = sizes.step_tokens // 4
            while rows > 3:
                prefill = steps.of_prompt(sizes.context - rows + 3, sizes.context)
                steps.run([prefill, *steps.decodes(3, generated=1)])
                rows //= 4
    finally:
        for name, errors in ops.errors.items():
            cells = {"Limit": f"{errors.tolerance:.1e}", f"Error, {mode}": f"{errors.worst:.1e}"}
            run.row(run.model, name, cells)
        faults = [f"{name}: {e}" for name, e in ops.errors.items() if not e.are_tolerable]
        calls = sum(errors.calls for errors in ops.errors.values())
        detail = " ".join(faults) or f"{calls} calls"
        run.check(f"The {mode} kernels match torch", calls and not faults, detail)


@dataclass
class Errors:
    """One op's errors. A row's error is the L2 norm of its difference, relative to torch's row."""

    tolerance: float
    worst: float = 0
    worst_rows: int = 0
    calls: int = 0

    def add(self, ours: Tensor, theirs: Tensor) -> None:
        errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
        error = float(errors.nan_to_num(nan=torch.inf).max())
        self.calls += 1
        if error >= self.worst:
            self.worst, self.worst_rows = error, len(ours)

    @property
    def are_tolerable(self) -> bool:
        return self.worst <= self.tolerance

    def __str__(self) -> str:
        return f"an error of {self.worst:.1e}, in a call with {self.worst_rows} rows."


class ComparedOps:
    """Ops that return the Triton kernels' results, and record their errors against torch."""

    name = "triton"

    def __init__(self, ours: TritonOps, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.place = ours.device, dtype, ours.place
        self.errors: dict[str, Errors] = {}
        self._ours, self._theirs = ours, ReferenceOps()
        self._tolerance = 2 * torch.finfo(dtype).eps
        # The two keep their keys in different layouts, so the reference has caches of its own.
        self._caches: dict[int, tuple[LayerCache, LayerCache]] = {}

    def linear(
        self, weight: Matrix, bias: Tensor | None = None, activation=Activation.IDENTITY, **how
    ):
        weight, bias = weight.to(self.device), None if bias is None else bias.to(self.device)
        ours = self._ours.linear(weight, bias, activation, **how)
        return self._compared_linear(ours, weight, bias, activation)

    def table(self, weight: Tensor):
        weight = weight.to(self.device)
        lookup, head = self._ours.table(weight)
        return lookup, self._compared_linear(head, weight, None, Activation.IDENTITY)

    def experts(self, routing: Routing, weights: Iterable[tuple[Matrix, Matrix]]):
        held = list(weights)
        ours = self._ours.experts(routing, held)
        placed = ((gate_up.to(self.device), down.to(self.device)) for gate_up, down in held)
        theirs = self._theirs.experts(routing, placed)
        name = f"{routing.chosen} of {len(held)} experts"

        def both(x: Tensor, router_logits: Tensor, residual: Tensor) -> Tensor:
            result = ours(x, router_logits, residual)
            biased_scores = (router_logits.sigmoid() + routing.bias).topk(routing.chosen + 1).values
            clear = biased_scores[:, -2] - biased_scores[:, -1] > _ROUTING_TIE
            if clear.any():
                expected = theirs(x.float(), router_logits, residual.float())
                self._record(name, self._tolerance, result[clear], expected[clear], residual[clear])
            return result

        return both

    def rms_norm(self, x: Tensor, *settings, **named) -> Tensor:
        ours = self._ours.rms_norm(x, *settings, **named)
        return self._record_norm(ours, self._theirs.rms_norm(x.float(), *settings, **named))

    def add_and_norm(self, x: Tensor, update: Tensor, *settings) -> tuple[Tensor, Tensor]:
        total, normed = self._ours.add_and_norm(x, update, *settings)
        total = self._record("Sum before a norm", _FLOAT32_TOLERANCE, total, x + update)
        return total, self._record_norm(normed, self._theirs.rms_norm(total, *settings))

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, batch: Batch, norms
    ) -> Tensor:
        blocks, kv_heads, _, dim = cache.values.shape
        if id(cache) not in self._caches:
            reference_cache = poisoned_cache(blocks, kv_heads, dim, cache.keys.dtype, self.device)
            for tensor in (cache.keys, cache.values) if cache.scales is None else (cache.scales,):
                tensor.fill_(torch.nan)  # So that reading an unwritten slot shows.
            self._caches[id(cache)] = cache, reference_cache
        ours = self._ours.attention(queries, keys, values, cache, batch, norms)
        with self.device:
            reference_cache = self._caches[id(cache)][1]
            operands = queries.float(), keys.float(), values.float()
            theirs = self._theirs.attention(*operands, reference_cache, batch, norms)
        name = (
            f"Attention, {queries.shape[1] // dim} heads on {kv_heads}, {_name(cache.keys)} cache"
        )
        return self._record(name, self._tolerance, ours, theirs)

    def compile(self, forward: Forward, deeper_planes: int = 0) -> Forward:
        return forward

    def _compared_linear(self, ours, weight: Matrix, bias: Tensor | None, activation: Activation):
        theirs = self._theirs.linear(weight, bias, activation)
        kind = "AWQ" if isinstance(weight, Quantized) else _name(weight)
        tolerance = _FLOAT32_TOLERANCE if kind == "float32" else self._tolerance
        name = f"Product of {weight.shape[1]} inputs to {weight.shape[0]}, {kind}"

        def both(x: Tensor, residual: Tensor | None = None) -> Tensor:
            expected = theirs(x.float(), residual)
            return self._record(name, tolerance, ours(x, residual), expected, residual)

        return both

    def _record_norm(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """A 16-bit result must be the rounding of a value that is within float32's tolerance."""
        slack = _FLOAT32_TOLERANCE * theirs.abs()
        lowest, highest = (theirs - slack).to(ours.dtype), (theirs + slack).to(ours.dtype)
        is_rounding = (ours.dtype != torch.float32) & (lowest <= ours) & (ours <= highest)
        compared = torch.where(is_rounding, theirs, ours)
        name = f"RMS norm of {ours.shape[1]}"
        self._record(name, _FLOAT32_TOLERANCE, compared, theirs)
        return ours if self.errors[name].are_tolerable else theirs.to(ours.dtype)

    def _record(
        self,
        name: str,
        tolerance: float,
        ours: Tensor,
        theirs: Tensor,
        residual: Tensor | None = None,
    ) -> Tensor:
        # A residual is often far larger than the op's own result, and would hide an error in it.
        added = 0 if residual is None else residual.float()
        theirs = theirs.to(ours.dtype)
        self.errors.setdefault(name, Errors(tolerance)).add(
            ours.float() - added, theirs.float() - added
        )
        # Replace a wrong result, or every later kernel would seem to fail too.
        return ours if self.errors[name].are_tolerable else theirs


def _name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
