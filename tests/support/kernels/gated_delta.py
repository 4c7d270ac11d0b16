"""Random gated-delta layers, and one series of steps that each back end's kernels are held to."""

from functools import partial

import torch

from tandem_compute.ops import DeltaInputs, DeltaLayer, Extent, StateCache
from tandem_core.model.state_slots import NO_STATE, StateSlots
from tests.support.kernels.operands import batch_of

SLOTS = 8


def widths_of(shape):
    return [shape.channels, shape.value_heads * shape.value_dim, *[shape.value_heads] * 2]


def random_layer(shape, device=None):
    """Its heads range from a memory of thousands of tokens to one of a few."""
    weights = (
        torch.randn(shape.taps, shape.channels) * shape.taps**-0.5,
        torch.linspace(1, 2, shape.value_heads),
        torch.linspace(-8, -1, shape.value_heads),
        1 + torch.randn(shape.value_dim) / 4,
    )
    return DeltaLayer(shape, *(weight.to(device) for weight in weights), 1e-6)


def poisoned_states(shape, device=None, slots=SLOTS):
    cache = StateCache.allocate(slots, shape, device)
    cache.matrices.fill_(torch.nan)
    cache.history.fill_(torch.nan)
    return cache


def extent(start, end, own, source=None, saves=()):
    source = (own if start else NO_STATE) if source is None else source
    return Extent(start, end, range(end), StateSlots(source, own, saves))


def mixed_steps(length=9):
    """Prefills beside decodes, chunks shorter than the convolution, and saved states."""
    return [
        [extent(0, length, 1, saves=[(1, 4), (length - 3, 5)]), extent(0, 1, 0)],
        [extent(1, 3, 0, saves=[(2, 6)]), extent(length, length + 1, 1), extent(1, 5, 2, source=4)],
        [extent(3, 4, 0), extent(1, 2, 3, source=4), extent(5, 6, 2)],
        [extent(2, 3, 3), extent(4, 5, 0), extent(length - 3, length - 2, 1, source=5)],
    ]


def forward_of(ops, layer, cache, dtype=torch.float32):
    """The layer as a function of one tensor, which has all its inputs side by side."""

    def forward(x, batch):
        inputs = DeltaInputs(*x.to(dtype).split(widths_of(layer.shape), 1))
        return ops.gated_delta(inputs, layer, cache, batch)

    return forward


def run_steps(ops, shape, steps, dtype=torch.float32, *, rounding=None, compiled=lambda f: f):
    """Returns all steps' rows, and both tensors of the cache. The inputs depend on the position."""
    torch.manual_seed(0)
    layer, cache = random_layer(shape, ops.device), poisoned_states(shape, ops.device)
    longest = max(each.end for step in steps for each in step)
    tokens = torch.randn(longest, sum(widths_of(shape))).to(rounding or dtype).float()
    forward, results = compiled(forward_of(ops, layer, cache, dtype)), []
    for step in steps:
        x = torch.cat([tokens[each.start : each.end] for each in step]).to(ops.device)
        results.append(forward(x, batch_of(step, 8))[:, : widths_of(shape)[1]].float().clone())
    return [tensor.cpu() for tensor in (torch.cat(results), cache.matrices, cache.history)]


def through(runner):
    """For `compiled`. A GraphRunner needs a result that is as wide as the input."""

    def widened(forward, x, batch):
        result = forward(x, batch).float()
        return torch.nn.functional.pad(result, (0, x.shape[1] - result.shape[1]))

    return lambda forward: runner(partial(widened, forward))


def same_bits(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in pairs)
