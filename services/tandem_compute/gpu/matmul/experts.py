"""A mixture-of-experts layer. Routing stays on the GPU, so the host never waits for it."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem_compute.gpu.arithmetic import round_to, sigmoid
from tandem_compute.gpu.device import ceil_div, next_power_of_two
from tandem_compute.gpu.matmul.launcher import Grouping, Matmul
from tandem_compute.gpu.matmul.packing import PackedLayer
from tandem_compute.matrices import Matrix
from tandem_compute.ops import Activation, Routing, checked

_TILE = 1024


class StackedExperts:
    def __init__(
        self,
        matmul: Matmul,
        dtype: torch.dtype,
        routing: Routing,
        weights: Iterable[tuple[Matrix, Matrix]],
    ) -> None:
        self._matmul, self._gpu, self._routing = matmul, matmul.gpu, routing
        self._dtype = dtype
        self._count = count = len(routing.bias)
        if not 0 < routing.chosen <= count:
            raise ValueError(f"{routing.chosen} of {count} experts cannot be chosen.")
        stacks: list[PackedLayer] = []
        for index, (gate_up, down) in zip(range(count), weights, strict=True):
            layers = (
                PackedLayer.of(
                    gate_up, None, Activation.SWIGLU, self._gpu.device, dtype, rounds=True
                ),
                PackedLayer.of(down, None, Activation.IDENTITY, self._gpu.device, dtype),
            )
            if not stacks:
                stacks = [layer.empty_stack(count) for layer in layers]
            for stack, layer in zip(stacks, layers, strict=True):
                stack.put(index, layer)
        self._gate_up, self._down = stacks
        if (self._down.inputs, self._down.outputs) != (self._gate_up.outputs, self._gate_up.inputs):
            raise ValueError("An expert's down projection must undo the widths of its gate and up.")

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None) -> Tensor:
        matmul, rows, width = self._matmul, len(x), self._gate_up.inputs
        expert_of, shares = self._route(checked(router_logits, rows, self._count))
        # If few rows share an expert, grouping rows by expert would save little memory traffic.
        if not matmul.deterministic and (rows == 1 or 4 * len(expert_of) <= self._count):
            hidden = matmul.gemv(self._gate_up, x, expert_of=expert_of)
            results = matmul.gemv(self._down, hidden, expert_of=expert_of)
        else:
            grouping = self._group(expert_of)
            hidden = matmul.gemm(self._gate_up, x, grouping=grouping)
            results = matmul.gemm(self._down, hidden, grouping=grouping)
        if residual is not None:
            dtype = checked(residual, rows, width, dtype=self._dtype).dtype
        else:  # float16 could overflow.
            dtype = torch.float32 if self._dtype == torch.float16 else self._dtype
        out = self._gpu.empty(rows, width, dtype=dtype)
        self._gpu.launch(
            mix_results,
            (rows, ceil_div(width, _TILE)),
            results,
            shares,
            residual,
            out,
            WIDTH=width,
            CHOSEN=self._routing.chosen,
            TILE=_TILE,
        )
        return out

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing, choices = self._routing, len(logits) * self._routing.chosen
        expert_of, shares = self._gpu.empty(choices, dtype=torch.int32), self._gpu.empty(choices)
        self._gpu.launch(
            choose_experts,
            (len(logits),),
            logits,
            checked(routing.bias, self._count),
            expert_of,
            shares,
            float(routing.scale),
            EXPERTS=self._count,
            PADDED_EXPERTS=next_power_of_two(self._count),
            CHOSEN=routing.chosen,
            NORMALISES=routing.normalises,
            SOFTMAX=routing.softmax,
            num_warps=1,
        )
        return expert_of, shares

    def _group(self, expert_of: Tensor) -> Grouping:
        order = torch.empty_like(expert_of)
        counts = self._gpu.empty(next_power_of_two(self._count), dtype=torch.int32)
        self._gpu.launch(
            group_by_expert, (len(counts),), expert_of, order, counts, len(order), TILE=_TILE
        )
        return Grouping(order, counts)


@triton.jit
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_of: tl.tensor,
    shares: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISES: tl.constexpr,
    SOFTMAX: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    available = experts < EXPERTS
    scores = tl.load(logits + row * EXPERTS + experts, available, other=float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(scores)
    biased_scores = scores + tl.load(bias + experts, available, other=0.0)
    # A row of NaN must still choose valid experts.
    biased_scores = tl.where(biased_scores == biased_scores, biased_scores, float("inf"))
    ranks = tl.full((PADDED_EXPERTS,), -1, tl.int32)
    for rank in range(CHOSEN):
        best = tl.max(tl.where(available, biased_scores, float("-inf")))
        taken = experts == tl.min(tl.where(available & (biased_scores == best), experts, EXPERTS))
        ranks = tl.where(taken, rank, ranks)
        available &= ~taken
    chosen = ranks >= 0
    if NORMALISES:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(expert_of + row * CHOSEN + ranks, experts, chosen)
    tl.store(shares + row * CHOSEN + ranks, scores * scale, chosen)


@triton.jit(do_not_specialize=["rows"])
def group_by_expert(
    expert_of: tl.tensor, order: tl.tensor, counts: tl.tensor, rows: tl.tensor, TILE: tl.constexpr
) -> None:
    """Sorts rows by expert. It is a counting sort with one program per expert, and no atomics."""
    expert = tl.program_id(0)
    earlier = tl.zeros((TILE,), tl.int32)
    for start in range(0, rows, TILE):
        at = start + tl.arange(0, TILE)
        earlier += (tl.load(expert_of + at, at < rows, other=expert) < expert).to(tl.int32)
    order += tl.sum(earlier)
    count = 0
    for start in range(0, rows, TILE):
        at = start + tl.arange(0, TILE)
        own = tl.load(expert_of + at, at < rows, other=-1) == expert
        tl.store(order + count + tl.cumsum(own.to(tl.int32), 0) - 1, at, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def mix_results(
    results: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    if residual is None:
        total = tl.zeros((TILE,), tl.float32)
    else:
        total = tl.load(residual + row * WIDTH + columns, inside).to(tl.float32)
    for rank in tl.static_range(CHOSEN):
        choice = row * CHOSEN + rank
        total += tl.load(results + choice * WIDTH + columns, inside) * tl.load(shares + choice)
    tl.store(out + row * WIDTH + columns, round_to(total, out.dtype.element_ty), inside)
