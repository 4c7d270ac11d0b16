"""The three tiers of a tiny model over the stand-in. The floors stay those of the large model."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_report import plan
from benchmarks.gpu_report.models import shapes
from benchmarks.host import checkpoint, floors, table
from benchmarks.host.loads import Loads, Size
from benchmarks.host.tiers import running
from benchmarks.host.words import words
from tests import ROOT

pytestmark = pytest.mark.slow

VOCABULARY, BATCH, EXTRA_S = 2048, 4, 0.03
SIZE = Size(context=100, decode_steps=24, prompts=3, photos=2, photo_tokens=(4, 3))


@pytest.fixture(scope="module")
def loads(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("host"), shapes.small(plan.DENSE)
    checkpoint.write(replace(shape, text=shape.text | {"vocab_size": VOCABULARY}), folder)
    with running(ROOT, folder, folder / "log", BATCH, extra_s=EXTRA_S) as tiers:
        tiers.wait_until_ready()
        yield Loads(tiers, words(VOCABULARY), SIZE)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_slow_host_shows_as_cpu_time_and_as_idle_time(loads, protocol):
    figures = asyncio.run(loads.decode(BATCH, protocol))
    floor_s = floors.step_s(np.ones(BATCH), np.full(BATCH, figures["context"]))
    assert figures["engine"] * BATCH == pytest.approx(figures["step"])
    assert figures["step"] > EXTRA_S
    # The measurement may begin and end inside a step, which the factor allows for.
    assert 1 - 1.2 * floor_s / EXTRA_S < figures["idle"] < 1
    assert figures["busy"] == pytest.approx(floor_s, rel=0.2)


def test_a_prefill_step_has_the_prompts_rows_and_launches_kernels(loads):
    figures = asyncio.run(loads.prefill())
    assert figures["step"] > figures["forward"] > EXTRA_S
    assert figures["rows"] > SIZE.context / 2
    assert figures["launches"] > 0


def test_the_embeddings_are_counted_in_bytes(loads):
    figures = asyncio.run(loads.embeddings())
    assert figures["megabytes"] == pytest.approx(4 * 3 * 32 * 2 / 1e6)
    assert 0 < figures["encoder"] * figures["megabytes"] < figures["encoder_in_all"]


def test_the_table_judges_the_median_ratio():
    row = table.Row("Engine", "load", "engine", "µs", times_less=8)
    theirs = {"load": [{"engine": 90e-6}] * 3}

    def line(*microseconds):
        return table.lines([row], {"load": [{"engine": n / 1e6} for n in microseconds]}, theirs)[1]

    assert line(9, 10, 30).endswith("9.0 (3.0 to 10.0)  8x less: met")
    assert line(9, 15, 30).endswith("8x less: MISSED")
