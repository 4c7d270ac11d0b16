"""The lists of spans that the host writes for the attention kernels."""

import numpy as np
import pytest
import torch

from tandem_compute.gpu.attention.batches import PlacedBatch
from tandem_compute.gpu.attention.spans import SPAN_FIELDS, SPAN_ROWS
from tandem_compute.ops import Batch
from tests.support.models.random_decoders import extents_of


def placed(ranges, **options):
    angles = torch.zeros(sum(map(len, ranges)), 1)
    batch = Batch.of(extents_of(ranges, max(tokens.stop for tokens in ranges)), angles, angles)
    return PlacedBatch.on(torch.device("cpu"), batch, **options)


def entries(spans):
    return spans.view(-1, SPAN_FIELDS)[1 : 1 + spans[0]].tolist()


def split_counts(contexts):
    batch = placed([range(context - 1, context) for context in contexts])
    return [count for *_, count in entries(batch.decodes)]


@pytest.mark.parametrize("prefers_flash", [False, True])
def test_every_row_is_in_one_span_and_no_span_crosses_sequences(prefers_flash):
    random = np.random.default_rng(0)
    for _ in range(50):
        counts = random.choice([1, 1, 2, 3, 128, 129, 300], random.integers(1, 12))
        ranges = [range(n, n + count) for count in counts for n in [random.integers(3000)]]
        batch = placed(ranges, prefers_flash=prefers_flash)
        spans = [range(*span[:2]) for span in entries(batch.prefills) + entries(batch.decodes)]
        assert max(map(len, spans), default=0) <= SPAN_ROWS
        flash = range(*batch.flash[:2].tolist())
        assert len(flash) == (counts.max() if prefers_flash and counts.max() > 1 else 0)
        assert sorted(row for span in (*spans, flash) for row in span) == list(range(counts.sum()))
        assert all(batch.table_starts[span[0]] == batch.table_starts[span[-1]] for span in spans)
        splits = entries(batch.splits)
        for row, end, first, count in entries(batch.decodes):
            assert splits[first : first + count] == [[row, end, n, count] for n in range(count)]


@pytest.mark.parametrize(("rows", "splits"), [(1, 32), (64, 5), (65, 4), (128, 3), (256, 2)])
def test_large_batches_are_split_too(rows, splits):
    assert split_counts([2300] * rows) == [splits] * rows


def test_a_long_context_gets_more_splits_than_short_ones_beside_it():
    assert split_counts([32000] + [100] * 255) == [32] + [1] * 255
