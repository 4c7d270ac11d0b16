"""The ops in plain torch. Tests compare kernels with these, and they run if no kernel can."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from tandem_compute.matrices import Matrix, Quantized
from tandem_compute.ops import (
    Activation,
    Batch,
    DeltaInputs,
    DeltaLayer,
    Experts,
    Forward,
    HeadNorms,
    LayerCache,
    Linear,
    Lookup,
    Routing,
    StateCache,
)
from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.state_slots import NO_STATE


class ReferenceOps:
    name = "torch"
    device = torch.device("cpu")

    def linear(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        activation: Activation = Activation.IDENTITY,
        *,
        rounds: bool = False,
    ) -> Linear:
        # Use float32: torch cannot multiply mixed dtypes, and most CPUs are slow in bfloat16.
        weight_fp32 = weight.dequantized() if isinstance(weight, Quantized) else weight.float()
        bias_fp32 = None if bias is None else bias.float()

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = functional.linear(x, weight_fp32, bias_fp32)
            if activation is Activation.SWIGLU:
                gate, up = out.chunk(2, dim=1)
                out = functional.silu(gate) * up
            elif activation is Activation.GELU_TANH:
                out = functional.gelu(out, approximate="tanh")
            return out if residual is None else out + residual

        return apply

    def table(self, weight: Tensor) -> tuple[Lookup, Linear]:
        weight_fp32 = weight.float()
        return lambda token_ids: weight_fp32[token_ids], self.linear(weight_fp32)

    def experts(self, routing: Routing, weights: Iterable[tuple[Matrix, Matrix]]) -> Experts:
        layers = [
            (self.linear(gate_up, activation=Activation.SWIGLU), self.linear(down))
            for gate_up, down in weights
        ]

        def apply(x: Tensor, router_logits: Tensor, residual: Tensor | None) -> Tensor:
            scores = router_logits.softmax(1) if routing.softmax else router_logits.sigmoid()
            ranking = (scores + routing.bias).argsort(dim=1, descending=True, stable=True)
            chosen = ranking[:, : routing.chosen]
            factors = scores.gather(1, chosen)
            if routing.normalises:
                factors = factors / (factors.sum(1, keepdim=True) + 1e-20)
            out = torch.zeros_like(x) if residual is None else residual.clone()
            for expert in chosen.unique().tolist():
                rows, ranks = (chosen == expert).nonzero(as_tuple=True)
                gate_up, down = layers[expert]
                out[rows] += down(gate_up(x[rows])) * (routing.scale * factors[rows, ranks, None])
            return out

        return apply

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        out = functional.rms_norm(x, weight.shape, weight, epsilon)
        return out if residual is None else out + residual

    def place(self, batch: Batch) -> Batch:
        return batch

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cache: LayerCache,
        batch: Batch,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        head_dim = cache.values.shape[-1]
        queries, keys, values = (x.unflatten(1, (-1, head_dim)) for x in (queries, keys, values))
        if norms:
            queries = self.rms_norm(queries, norms.queries, norms.epsilon)
            keys = self.rms_norm(keys, norms.keys, norms.epsilon)
        _store(_rotate(keys, batch), values, batch.slots, cache)

        starts, counts = batch.table_starts.unique_consecutive(return_counts=True)
        sequences = zip(
            starts.tolist(),
            _rotate(queries, batch).split(counts.tolist()),
            batch.visible.split(counts.tolist()),
            strict=True,
        )
        results = [
            _attend(rows, visible, batch.tables[start:], cache)
            for start, rows, visible in sequences
        ]
        return torch.cat(results).flatten(1)

    def gated_delta(
        self, inputs: DeltaInputs, layer: DeltaLayer, cache: StateCache, batch: Batch
    ) -> Tensor:
        assert batch.states is not None
        assert batch.saves is not None
        results = []
        for first, end, source, own in batch.states.tolist():
            rows = DeltaInputs(*(x[first:end] for x in inputs))
            writes = [*enumerate(batch.saves[first:end].tolist()), (end - first - 1, own)]
            writes = [(row, slot) for row, slot in writes if slot != NO_STATE]
            results.append(_delta_rule(rows, layer, cache, source, writes))
        normed = self.rms_norm(torch.cat(results), layer.norm, layer.epsilon)
        return normed.flatten(1) * functional.silu(inputs.z)

    def gate(self, x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
        out = x * logits.sigmoid()
        return out if residual is None else out + residual

    def compile(self, forward: Forward, deeper_planes: int = 0) -> Forward:
        return forward


def _delta_rule(
    rows: DeltaInputs,
    layer: DeltaLayer,
    cache: StateCache,
    source: int,
    writes: list[tuple[int, int]],
) -> Tensor:
    """Runs one sequence. Each (row, slot) of `writes` gets the state after that row."""
    key_heads, heads, key_dim, _, taps = layer.shape
    state, history = (
        x.new_zeros(x.shape[1:]) if source == NO_STATE else x[source]
        for x in (cache.matrices, cache.history)
    )
    inputs = torch.cat([history, rows.qkv])
    mixed = functional.silu((inputs.unfold(0, taps, 1) * layer.convolution.T).sum(2))
    both = mixed[:, : 2 * key_heads * key_dim].unflatten(1, (-1, key_dim))
    both = both * (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(heads // key_heads, dim=1)[:, :, None].chunk(2, dim=1)
    values = mixed[:, 2 * key_heads * key_dim :].unflatten(1, (heads, 1, -1))
    decays = (-layer.decay_rates * functional.softplus(rows.a + layer.step_bias)).exp()
    results = []
    for row, strength in enumerate(rows.b.sigmoid()):
        state = state * decays[row, :, None, None]
        state += keys[row].mT * ((values[row] - keys[row] @ state) * strength[:, None, None])
        results.append((queries[row] @ state)[:, 0] * key_dim**-0.5)
        for slot in (slot for after, slot in writes if after == row):
            cache.matrices[slot], cache.history[slot] = state, inputs[row + 1 : row + taps]
    return torch.stack(results)


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    cos, sin, pairs = batch.cos[:, None], batch.sin[:, None], batch.cos.shape[1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _store(keys: Tensor, values: Tensor, slots: Tensor, cache: LayerCache) -> None:
    block, offset = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
    if cache.scales is not None:
        both = torch.stack([keys, values], dim=2)
        scales = both.abs().amax(-1) / 127
        cache.scales[block, :, :, offset] = scales
        keys, values = (both / scales[..., None]).nan_to_num(0).round().unbind(2)
    cache.keys[block, :, :, offset] = keys.to(cache.keys.dtype)
    cache.values[block, :, offset] = values.to(cache.values.dtype)


def _attend(queries: Tensor, visible: Tensor, table: Tensor, cache: LayerCache) -> Tensor:
    tokens = int(visible.max())
    blocks = table[: math.ceil(tokens / BLOCK_TOKENS)]
    keys = cache.keys[blocks].permute(1, 0, 3, 2).flatten(1, 2)[:, :tokens]
    values = cache.values[blocks].transpose(0, 1).flatten(1, 2)[:, :tokens]
    if cache.scales is not None:
        scales = cache.scales[blocks].permute(2, 1, 0, 3).flatten(2)[:, :, :tokens, None]
        keys, values = keys * scales[0], values * scales[1]
    return functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys.float()[None],
        values.float()[None],
        attn_mask=torch.arange(tokens) < visible[:, None],
        enable_gqa=True,
    )[0].transpose(0, 1)
