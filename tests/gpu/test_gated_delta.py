"""Checks the Triton kernels of the gated-delta layer against the torch reference."""

import pytest
import torch

from tandem_compute.gpu import gated_delta, graphs
from tandem_compute.ops import DeltaShape
from tandem_compute.reference import ReferenceOps
from tests.gpu.test_graphs import fake_capture
from tests.gpu.test_kernels import assert_matches
from tests.support.kernels.gated_delta import extent, mixed_steps, run_steps, same_bits, through

TINY = DeltaShape(key_heads=1, value_heads=2, key_dim=16, value_dim=16, taps=4)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.float32, DeltaShape(2, 4, 12, 24, 4)), (torch.bfloat16, DeltaShape(1, 1, 128, 32, 2))],
)
def test_rows_and_states_match_the_reference(make_ops, monkeypatch, dtype, shape):
    monkeypatch.setattr(gated_delta, "_USUAL_SEQUENCES", 2)
    rows, *cache = run_steps(make_ops(dtype), shape, mixed_steps(5), dtype)
    their_rows, *their_cache = run_steps(ReferenceOps(), shape, mixed_steps(5), rounding=dtype)
    assert_matches(rows, their_rows, dtype)
    for ours, theirs in zip(cache, their_cache, strict=True):
        assert_matches(ours, theirs, torch.float32)


def test_bits_do_not_depend_on_chunks(make_ops):
    ops, chunks = make_ops(torch.float16), [(0, 1), (1, 3), (3, 4), (4, 8)]
    whole = run_steps(ops, TINY, [[extent(0, 8, 1)]], torch.float16)
    chunked = run_steps(ops, TINY, [[extent(*chunk, 1)] for chunk in chunks], torch.float16)
    assert same_bits(chunked, whole)


def test_neither_a_capture_nor_padding_changes_a_state(make_ops, device):
    capture = graphs.CudaCapture(device) if device.type == "cuda" else fake_capture
    replayed = through(lambda forward: graphs.GraphRunner(forward, capture, 0, prefers_flash=False))
    ops, steps = make_ops(torch.float32), mixed_steps(5)
    assert same_bits(run_steps(ops, TINY, steps, compiled=replayed), run_steps(ops, TINY, steps))
