"""Requests that share a tower call, through all three tiers. The CPU batches as a GPU does."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest

import tandem
from tandem_encoder.tower.batching import Batcher
from tandem_encoder.tower.runner import Runner
from tests.support.media.drawing import encoded
from tests.support.messages import scene
from tests.support.patience import eventually
from tests.support.tiers import fleet
from tests.support.tiers.cues import namespace_of
from tests.support.tiers.faults import KILLS_ENCODERS, Faults

FAILS = "fails in the tower"
OPTIONS = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "detail": "low"}


class SharedCalls(Faults):
    def gather(self, *counts):
        """Each of the next calls waits until that many jobs are waiting."""
        (self.folder / "gather").write_text(" ".join(map(str, counts)))

    def call_sizes(self):
        return [int(size) for size in (self.folder / "sizes").read_text().split()]

    def __call__(self):
        super().__call__()
        next_jobs, Runner.pixels_per_call = Batcher._next_jobs, 10**9
        # Each unit keeps its bits, so that answers can be compared exactly on any CPU.
        run = Runner.__call__
        Runner.__call__ = lambda runner, units: [run(runner, [unit])[0] for unit in units]

        def gathered(batcher):
            cue = self.folder / "gather"
            count, *later = (cue.exists() and cue.read_text().split()) or [0]
            if len(batcher._waiting) < int(count):
                return []
            if count:
                self.gather(*later)
            # If another job ran first, the crash could lose its embedding, and it would run twice.
            batcher._waiting.sort(key=lambda job: min(job.keys)[0] != namespace_of(KILLS_ENCODERS))
            return next_jobs(batcher)

        Batcher._next_jobs = gathered

    def _tower(self, pipeline, units, cancelled):
        with (self.folder / "sizes").open("a") as sizes:
            print(len(units), file=sizes)
        if any(unit.key[0] == namespace_of(FAILS) for unit, _ in units):
            raise RuntimeError("CUDA out of memory")
        super()._tower(pipeline, units, cancelled)


@pytest.fixture(scope="module")
def _pool(tiers, tiny, tmp_path_factory):
    with mock.patch.object(fleet, "Faults", SharedCalls):
        pool = fleet.Fleet(tiers, tiny, tmp_path_factory.mktemp("faults"), 1)
    yield pool
    pool.stop()


@pytest.fixture
def pool(_pool):
    yield _pool
    _pool.heal()
    eventually(_pool.holds_nothing)


def ask(pool, seed, salt):
    with pool.client() as client:
        try:
            return client.ask("?", encoded(scene(seed), "PNG"), cache_salt=salt, **OPTIONS).choices
        except tandem.TandemError as error:
            return error


def ask_together(pool, seeds, salts, gathered):
    pool.faults.release()
    pool.faults.gather(*gathered)
    with ThreadPoolExecutor(len(seeds)) as threads:
        return list(threads.map(partial(ask, pool), seeds, salts))


def test_requests_share_a_call_and_a_repeated_image_is_encoded_once(pool):
    alone = [ask(pool, seed, "alone") for seed in (1, 2, 3)]
    assert alone[0] != alone[1] != alone[2]
    [before] = pool.total("encoded_units")
    assert ask_together(pool, [1, 2, 3, 1], ["shared"] * 4, gathered=[4]) == [*alone, alone[0]]
    assert pool.faults.call_sizes() == [3] and pool.total("encoded_units") == [before + 3]


def test_after_a_shared_call_fails_only_the_cause_gets_an_error(pool):
    alone = [ask(pool, seed, "alone") for seed in (4, 5)]
    *answers, error = ask_together(pool, [4, 5, 6], ["a", "b", FAILS], gathered=[3])
    assert answers == alone and isinstance(error, tandem.TandemError)
    assert pool.faults.call_sizes() == [3, 1, 1, 1]


def test_after_a_shared_call_crashes_only_the_cause_is_refused(pool):
    alone = [ask(pool, seed, "alone") for seed in (7, 8)]
    with pool.supervised() as restarted:
        # The three also meet in the restarted encoder, where they must not share a call.
        *answers, error = ask_together(pool, [7, 8, 9], ["c", "d", KILLS_ENCODERS], gathered=[3, 3])
        eventually(lambda: len(restarted) >= 2)
    assert answers == alone and isinstance(error, tandem.CrashedReplica)
    assert pool.faults.call_sizes() == [3, 1, 1, 1] and len(restarted) == 2
