"""Compares CUDA graph replays with eager steps. Without a GPU, the capture is faked."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tandem_compute.gpu import graphs
from tandem_compute.gpu.batches import BUCKETS
from tandem_compute.ops import Extent, LayerCache
from tests.support.operands import batch_of, random_weight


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

    return lambda forward: graphs.GraphRunner(forward, counted, device)


def decoding(count, length=0):
    extents = [Extent(length, length + 1, [n, count + n]) for n in range(count)]
    return batch_of(extents, 8)


def add_visible(x, batch):
    return x.add_(batch.visible[:, None])


def test_replayed_steps_give_the_bits_and_the_cache_of_eager_ones(make_ops, device, replayed):
    ops, weight = make_ops(torch.float16, deterministic=True), random_weight(48, 16, torch.float16)
    project = ops.linear(weight)

    def run(compiled):
        cache = LayerCache(*torch.zeros(2, 8, 1, 16, 16, dtype=torch.float16, device=device))
        forward = compiled(lambda x, batch: ops.attention(*project(x).split(16, 1), cache, batch))
        tables, lengths, results = [[0, 5], [3], [6], [1]], [0] * 4, []
        torch.manual_seed(1)
        # The steps of three rows follow one of four, whose last row must not be written again.
        for counts in ({0: 15, 1: 2}, {0: 1, 1: 1, 2: 1, 3: 1}, {2: 1, 0: 1, 1: 1}, {0: 1}):
            extents = [Extent(lengths[n], lengths[n] + k, tables[n]) for n, k in counts.items()]
            lengths = [length + counts.get(n, 0) for n, length in enumerate(lengths)]
            x = torch.randn(sum(counts.values()), 16).to(device)
            results.append(forward(x, ops.place(batch_of(extents, 8))).clone())
        return torch.cat(results), cache.keys, cache.values

    for ours, eager in zip(run(replayed), run(lambda forward: forward), strict=True):
        assert torch.equal(ours, eager)


def test_each_bucket_is_captured_once_and_serves_all_its_sizes(
    make_ops, device, replayed, captures
):
    ops, forward = make_ops(torch.float16), replayed(add_visible)
    for rows in (*range(1, 70), BUCKETS[-1], 3, 1):
        x = torch.randn(rows, 4).to(device)
        expected = x + (rows % 32 + 1)
        assert torch.equal(forward(x, ops.place(decoding(rows, length=rows % 32))), expected)
    assert len(captures) == sum(size <= 96 for size in BUCKETS) + 1


@pytest.mark.parametrize(
    "extents",
    [
        [Extent(0, 1, [0]), Extent(0, 2, [1])],
        [Extent(0, 1, [n]) for n in range(BUCKETS[-1] + 1)],
        [Extent(0, 1, range(1000))],
    ],
    ids=["prefill", "too many rows", "too many blocks"],
)
def test_other_batches_run_eagerly(make_ops, device, replayed, captures, monkeypatch, extents):
    monkeypatch.setattr(graphs, "_BUFFER_ENTRIES", 1000 if len(extents) == 1 else 100_000)
    batch = batch_of(extents, 8)
    x = torch.zeros(len(batch.slots), 1, device=device)
    result = replayed(add_visible)(x, make_ops(torch.float16).place(batch))
    assert result.flatten().tolist() == batch.visible.tolist()
    assert not captures


def test_batches_placed_ahead_of_a_busy_device_keep_their_own_contents(make_ops, device):
    ops, work = make_ops(torch.float16), torch.ones(4096 if device.type == "cuda" else 1, 4096)
    work = work.to(device)
    for _ in range(20):
        work @ work.T
    placed = [ops.place(decoding(3, length)) for length in range(30)]
    assert [batch.visible.tolist() for batch in placed] == [[n + 1] * 3 for n in range(30)]


def test_a_capture_in_one_thread_survives_pinning_in_another(make_ops, device, replayed):
    ops, sizes = make_ops(torch.float16), iter(range(20, 30))

    def forward(x, batch):
        pins = {"pin_memory": device.type == "cuda"}
        pinning = threading.Thread(target=torch.empty, args=[1 << next(sizes)], kwargs=pins)
        pinning.start()
        pinning.join()
        return add_visible(x, batch)

    with ThreadPoolExecutor(1) as engine:
        x, batch = torch.zeros(2, 1, device=device), ops.place(decoding(2, 6))
        assert engine.submit(replayed(forward), x, batch).result().tolist() == [[7], [7]]
