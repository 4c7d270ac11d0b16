"""Checks the reference against transformers, and each build's C kernel against the reference."""

import pytest
import torch
from torch.testing import assert_close

from tandem_compute.ops import DeltaLayer, DeltaShape, Extent
from tandem_compute.reference import ReferenceOps
from tests.support.kernels.gated_delta import (
    extent,
    forward_of,
    mixed_steps,
    poisoned_states,
    random_layer,
    run_steps,
    same_bits,
    widths_of,
)
from tests.support.kernels.operands import batch_of

REFERENCE = ReferenceOps()
CLOSE = {"rtol": 1e-5, "atol": 1e-5, "equal_nan": True}
SMALL = DeltaShape(key_heads=2, value_heads=6, key_dim=16, value_dim=48, taps=4)


@torch.no_grad()
def test_the_reference_matches_transformers():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    torch.manual_seed(0)
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = {f"linear_{name}": size for name, size in zip(names, SMALL, strict=True)}
    theirs = qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(hidden_size=32, **sizes), 0)
    theirs.out_proj = torch.nn.Identity()
    theirs.norm.weight.normal_()
    theirs.dt_bias.uniform_(-7, 0)
    convolution = theirs.conv1d.weight[:, 0].T
    layer = DeltaLayer(
        SMALL, convolution, theirs.A_log.exp(), theirs.dt_bias, theirs.norm.weight, 1e-6
    )
    x = torch.randn(70, 32)
    inputs = torch.cat([getattr(theirs, f"in_proj_{name}")(x) for name in ("qkv", *"zba")], 1)
    forward = forward_of(REFERENCE, layer, poisoned_states(SMALL))
    chunks = [
        forward(inputs[start:end], batch_of([extent(start, end, 0)], 8))
        for start, end in ((0, 2), (2, 69), (69, 70))
    ]
    assert_close(torch.cat(chunks), theirs(x[None])[0], **CLOSE)


@pytest.mark.parametrize(
    "shape", [SMALL, DeltaShape(2, 2, 128, 128, 4), DeltaShape(1, 1, 32, 16, 2)], ids=str
)
def test_rows_and_states_match_the_reference(ops, shape):
    steps = mixed_steps(30)
    assert_close(run_steps(ops, shape, steps), run_steps(REFERENCE, shape, steps), **CLOSE)


@pytest.mark.parametrize("size", [1, 2, 7, 17])
def test_bits_depend_on_neither_chunks_nor_the_batch_nor_a_replay(ops, size):
    rows, *whole = run_steps(ops, SMALL, [[extent(0, 40, 1)]])
    steps = [[extent(0, 1, 0), extent(at, min(at + size, 40), 1)] for at in range(0, 40, size)]
    chunked_rows, *chunked = run_steps(ops, SMALL, steps, compiled=ops.compile)
    own = [row for row in range(len(chunked_rows)) if row % (size + 1)]
    assert same_bits([chunked_rows[own], *(x[1] for x in chunked)], [rows, *(x[1] for x in whole)])


@pytest.mark.parametrize("saved", [1, 2, 11, 20])
def test_a_sequence_goes_on_from_a_saved_state_with_the_same_bits(ops, saved):
    steps = [[extent(0, 20, 0, saves=[(saved, 5)])], [extent(20, 30, 0)]]
    steps += [[extent(saved, 30, 1, source=5), extent(saved, 30, 2, source=5)]]
    rows, *cache = run_steps(ops, SMALL, steps)
    assert torch.equal(rows[30:], rows[saved:30].repeat(2, 1))
    assert all(torch.equal(x[0], x[1]) and torch.equal(x[0], x[2]) for x in cache)


def test_gates_hold_far_from_zero_and_nan_stays_in_its_sequence(ops):
    torch.manual_seed(0)
    layer, x = random_layer(SMALL), torch.randn(12, sum(widths_of(SMALL)))
    x[2:8, -12:] = torch.tensor([-1e9, 200, -90, 30, 1e9, 88])[:, None]
    x[0], x[8:] = torch.nan, 0
    batch = batch_of([extent(0, 2, 0), extent(0, 6, 1), extent(0, 4, 2)], 8)
    ours, theirs = (
        forward_of(each, layer, poisoned_states(SMALL))(x, batch) for each in (ops, REFERENCE)
    )
    assert_close(ours, theirs, **CLOSE)
    assert ours[:2].isnan().all() and ours[2:].isfinite().all()


def test_operands_that_the_kernel_would_misread_are_refused(ops):
    def run(shape=SMALL, cache_shape=None, extents=None):
        forward = forward_of(ops, random_layer(shape), poisoned_states(cache_shape or shape))
        forward(torch.zeros(1, sum(widths_of(shape))), batch_of(extents or [extent(0, 1, 0)], 8))

    with pytest.raises(ValueError, match="needs the StateSlots"):
        run(extents=[Extent(0, 1, [0])])
    with pytest.raises(ValueError, match="after 2 tokens is not computed"):
        run(extents=[extent(0, 1, 0, saves=[(2, 1)])])
    with pytest.raises(ValueError, match="needs dense"):
        run(cache_shape=SMALL._replace(taps=3))
    with pytest.raises(ValueError, match="no multiple of 16"):
        run(SMALL._replace(key_dim=8))
    with pytest.raises(ValueError, match="cannot share"):
        run(SMALL._replace(value_heads=3))
