"""Compares CUDA graph replays with eager steps. Without a GPU, the capture is faked."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tandem_compute.gpu import graphs
from tandem_compute.gpu.graphs import DECODE_BUCKETS, mixed_bucket
from tandem_compute.ops import Extent, LayerCache
from tests.support.kernels.operands import batch_of


def fake_capture(step):
    """Like a graph, it sees only what `step` closed over, and has one tensor for its results."""
    result = step()
    return lambda: result.copy_(step())


@pytest.fixture
def captures():
    return []


@pytest.fixture
def replayed(device, captures):
    capture = graphs.CudaCapture(device) if device.type == "cuda" else fake_capture

    def counted(step):
        captures.append(step)
        return capture(step)

    def replay(forward, deeper_planes=0, *, flash=False):
        return graphs.GraphRunner(forward, counted, deeper_planes, prefers_flash=flash)

    return replay


def decoding(count, length=0):
    extents = [Extent(length, length + 1, [n, count + n]) for n in range(count)]
    return batch_of(extents, 8)


def add_visible(x, batch, *deeper_planes):
    return x + batch.visible[:, None] + sum(deeper_planes)


@pytest.mark.parametrize("flash", [False, True], ids=["deterministic", "flash"])
def test_replayed_steps_give_the_bits_and_the_cache_of_eager_ones(
    make_ops, device, replayed, captures, flash
):
    ops = make_ops(torch.float16, deterministic=not flash, flash_prefill=flash)
    steps = [{0: 13, 1: 2}, {0: 1, 1: 1, 2: 1, 3: 1}]
    # Each step of three rows follows a larger one, whose other rows must not be written again.
    steps += [{2: 1, 0: 1, 1: 1}, {3: 2, 0: 1, 1: 9, 2: 3}, {0: 1, 2: 2}, {0: 1}]

    def run(compiled):
        cache = LayerCache(*torch.zeros(2, 8, 1, 16, 16, dtype=torch.float16, device=device))
        forward = compiled(
            lambda x, batch: ops.attention(*x.split(16, 1), cache, batch).float().repeat(1, 3)
        )
        tables, lengths, results = [[0, 5], [3], [6], [1]], [0] * 4, []
        torch.manual_seed(1)
        for counts in steps:
            extents = [Extent(lengths[n], lengths[n] + k, tables[n]) for n, k in counts.items()]
            lengths = [length + counts.get(n, 0) for n, length in enumerate(lengths)]
            x = torch.randn(sum(counts.values()), 48).to(device)
            results.append(forward(x, batch_of(extents, 8)).clone())
        return torch.cat(results), cache.keys, cache.values

    ours, eager = run(lambda forward: replayed(forward, flash=flash)), run(lambda forward: forward)
    assert all(map(torch.equal, ours, eager))
    assert len(captures) == 3


def test_each_bucket_is_captured_once_and_serves_all_its_sizes(device, replayed, captures):
    forward = replayed(add_visible)
    for rows in (*range(1, 70), DECODE_BUCKETS[-1], 3, 1, 300):
        x = torch.randn(rows, 4).to(device)
        assert torch.equal(forward(x, decoding(rows, length=rows % 32)), x + (rows % 32 + 1))
    for rows in (290, *range(2, 70)):
        x, batch = torch.randn(rows, 4), batch_of([Extent(0, rows, range(20))], 8)
        assert torch.equal(forward(x.to(device), batch).cpu(), add_visible(x, batch))
    assert len(captures) == sum(size <= 96 for size in DECODE_BUCKETS) + 1 + 5


def test_padding_and_the_number_of_graphs_are_bounded():
    assert all(0 <= mixed_bucket(rows) - rows < max(64, rows / 8) for rows in range(1, 20000))
    assert len({mixed_bucket(rows) for rows in range(1, 2049)}) == 26


def test_one_graph_serves_steps_with_deeper_planes_and_without(device, replayed, captures):
    forward = replayed(add_visible, deeper_planes=2)
    for rows, planes in (16, 2), (16, 0), (5, 2), (1, 2), (7, 0):
        x, *deeper = torch.randn(1 + planes, rows, 4)
        batch = batch_of([Extent(0, rows, [0])], 8)
        result = forward(x.to(device), batch, *(plane.to(device) for plane in deeper))
        assert torch.equal(result.cpu(), add_visible(x, batch, *deeper))
    assert len(captures) == 1


def test_a_batch_with_too_many_blocks_runs_eagerly(device, replayed, captures, monkeypatch):
    monkeypatch.setattr(graphs, "_TABLE_ENTRIES", 999)
    forward = replayed(lambda x, batch: x + batch.tables[999] + batch.visible[:, None])
    result = forward(torch.zeros(3, 1, device=device), batch_of([Extent(0, 3, range(1000))], 8))
    assert result.flatten().tolist() == [1000, 1001, 1002]
    assert not captures


def test_steps_launched_ahead_of_a_busy_device_keep_their_own_batches(device, replayed):
    forward, x = replayed(add_visible), torch.zeros(3, 1, device=device)
    forward(x, decoding(3))
    work = torch.ones(4096 if device.type == "cuda" else 1, 4096, device=device)
    for _ in range(20):
        work @ work.T
    results = [forward(x, decoding(3, length)).clone() for length in range(30)]
    assert [result.flatten().tolist() for result in results] == [[n + 1] * 3 for n in range(30)]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_no_garbage_is_collected_during_a_capture(device, monkeypatch, was_enabled):
    if device.type != "cuda":
        monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    x, could_collect = torch.zeros(1, device=device), []

    def step():
        could_collect.append(gc.isenabled())
        return x + 1

    if not was_enabled:
        gc.disable()
    try:
        assert graphs.CudaCapture(device)(step)().tolist() == [1]
        assert (could_collect, gc.isenabled()) == ([was_enabled, False], was_enabled)
    finally:
        gc.enable()


def test_a_capture_in_one_thread_survives_pinning_in_another(device, replayed):
    sizes = iter(range(20, 30))

    def forward(x, batch):
        pins = {"pin_memory": device.type == "cuda"}
        pinning = threading.Thread(target=torch.empty, args=[1 << next(sizes)], kwargs=pins)
        pinning.start()
        pinning.join()
        return add_visible(x, batch)

    with ThreadPoolExecutor(1) as engine:
        x, batch = torch.zeros(2, 1, device=device), decoding(2, 6)
        assert engine.submit(replayed(forward), x, batch).result().tolist() == [[7], [7]]
