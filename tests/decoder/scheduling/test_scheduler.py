"""The scheduler and the block pool."""

import random
from collections import Counter

import pytest

from tandem_core.runtime.fairness import Owner
from tandem_decoder.scheduling.prompt import Prompt
from tests.decoder.scheduling.simulation import Request, Simulation, shared, span, text


def random_request(rng):
    """There are few pieces, so prompts often have equal or nearly equal prefixes."""
    pieces = [
        *(text(*[token] * count) for token in (0, 1) for count in (3, 16)),
        *(shared(span(handle, 20)) for handle in (b"cat", b"dog")),
        span(b"cat", 20, advance=2),
    ]
    segments = rng.choices(pieces, k=rng.randint(1, 4))
    owner = Owner(rng.choice([b"a", b"a", b"b", b"c"]), rng.choice("112"))
    namespace, answer_tokens = rng.choice([b"a", b"b"]), rng.randint(1, 40)
    return Request(*segments, namespace=namespace, answer_tokens=answer_tokens, owner=owner)


@pytest.mark.parametrize(("slots", "seeds"), [(0, 60), (4, 15), (12, 15)])
def test_every_block_is_accounted_for_and_holds_what_its_readers_expect(slots, seeds):
    seen = Counter()
    for seed in range(seeds):
        rng = random.Random(seed)
        limits = rng.choice([1, 5, 16, 64]), rng.randint(1, 8), rng.choice([None, 1, 6])
        simulation = Simulation(rng.randint(8, 30), *limits, slots)
        for step in range(150 * 100):
            if step < 150 and len(simulation.open) < 8 and rng.random() < 0.4:
                if rng.random() < 0.1 and not simulation.alone:
                    simulation.submit_alone(random_request(rng))
                else:
                    simulation.submit(random_request(rng))
            if simulation.open and rng.random() < 0.03:
                simulation.close(cancelled := rng.choice(simulation.open))
                simulation.scheduler.remove(cancelled)
            simulation.step()
            simulation.check_every_block_is_accounted_for()
            if step >= 150 and not simulation.open:
                break
        assert not simulation.open and not simulation.scheduler.pool.ref_counts, f"seed {seed}"
        seen += simulation.seen + Counter(preempted=simulation.scheduler.preemptions)
    events = "finished", "shared", "preempted", "fetched again", "ran alone"
    assert min(seen[event] for event in events) > 0
    assert bool(seen["restored"]) == bool(slots)


@pytest.mark.parametrize(
    ("second", "cached"),
    [
        (Request(text(*[5] * 16), span(b"cat", 40)), 48),
        (Request(text(*[5] * 16), span(b"dog", 40)), 16),
        (Request(text(*[5] * 16), span(b"cat", 40, positions=[0] * 120)), 16),
        (Request(text(*[5] * 16), span(b"cat", 40), namespace=b"other"), 0),
        (Request(text(*[5] * 16)), 0),
    ],
    ids=["same", "other pixels", "other positions", "other namespace", "all of it cached"],
)
def test_a_prefix_is_reused_only_as_far_as_it_is_the_same(second, cached):
    simulation = Simulation(16)
    simulation.run(Request(text(*[5] * 16), span(b"cat", 40)))
    assert simulation.run(second) == cached


def test_only_rows_beyond_the_cached_prefix_are_fetched():
    simulation = Simulation(16)
    simulation.run(Request(span(b"cat", 32), text(1)))
    simulation.run(second := Request(span(b"cat", 32), span(b"dog", 32)))
    assert second.fetched == {b"dog"}


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(3)

    def cached(token):
        return simulation.run(Request(text(*[token] * 17)))

    assert [cached(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 16, 0, 16, 0]


def test_a_live_stream_gets_a_token_in_every_step_of_a_long_prefill():
    simulation = Simulation(64, token_budget=10)
    live = simulation.submit(Request(text(1), answer_tokens=50))
    simulation.step()
    long = simulation.submit(Request(text(*[2] * 300)))
    for _ in range(20):
        simulation.step()
    assert (live.num_output_tokens, long.num_computed_tokens) == (21, 180)


def test_a_short_prompt_passes_a_queue_of_long_ones_which_a_stream_of_them_cannot_starve():
    simulation = Simulation(200, token_budget=32)
    videos = [simulation.submit(Request(text(*[token] * 640))) for token in (1, 2, 3)]
    simulation.step()
    photo = simulation.submit(Request(text(*[4] * 64)))
    for _ in range(4):
        simulation.step()
    assert (photo.num_output_tokens, videos[0].num_computed_tokens) == (1, 96)

    for step in range(3 * 640 // 16):
        if len(simulation.open) < 6:
            simulation.submit(Request(text(*[10 + step] * 40)))
        simulation.step()
    assert [video.num_output_tokens for video in videos] == [1, 1, 1]


def test_a_resumed_answer_does_not_wait_for_the_queue():
    simulation = Simulation(16, max_running=1)
    simulation.submit(Request(text(1)))
    resumed = Request(text(2), answer_tokens=3)
    resumed.token_ids.append(0)
    simulation.submit(resumed)
    assert [chunk.sequence for chunk in simulation.step().chunks] == [resumed]


def test_others_pause_from_run_alone_until_the_sequence_has_its_tokens_or_is_removed():
    simulation = Simulation(16)
    scheduler, ended = simulation.scheduler, []
    other = simulation.submit(Request(text(1), answer_tokens=9))

    def scheduled():
        return [chunk.sequence for chunk in simulation.step().chunks]

    alone = Request(text(2), answer_tokens=9)
    scheduler.run_alone(alone, 2, lambda: ended.append("finished"))
    assert not scheduler.has_work and not scheduler.schedule().chunks
    simulation.submit(alone)
    assert [scheduled(), scheduled()] == [[alone], [alone]] and not ended
    assert set(scheduled()) == {other, alone} and ended == ["finished"]

    scheduler.run_alone(never_added := Request(text(3)), 2, lambda: ended.append("removed"))
    scheduler.remove(never_added)
    assert set(scheduled()) == {other, alone} and ended == ["finished", "removed"]


def test_positions_follow_a_spans_grid_and_its_advance():
    grid = [0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1, 1]
    prompt = Prompt.of([text(7), span(b"cat", 4, positions=grid, advance=2), text(7)])
    assert prompt.positions_of(0, 8).tolist() == [
        *[[0, 0, 0], [1, 1, 1], [1, 1, 2], [1, 2, 1], [1, 2, 2]],
        *[[3, 3, 3], [4, 4, 4], [5, 5, 5]],
    ]
    assert prompt.positions_of(7, 8).tolist() == [[5, 5, 5]]


def test_a_prompt_goes_in_small_chunks_only_while_an_answer_waits_for_them():
    simulation = Simulation(64, mixed_prefill_budget=10)

    def sizes():
        return [chunk.end - chunk.start for chunk in simulation.step().chunks]

    simulation.submit(Request(text(1, 2), answer_tokens=3))
    simulation.step()
    simulation.submit(Request(text(*[3] * 300)))
    assert [sizes() for _ in range(4)] == [[1, 10], [1, 10], [256], [24]]


def test_a_prompt_that_no_step_has_room_for_takes_no_blocks_yet():
    simulation = Simulation(64, mixed_prefill_budget=10)
    simulation.submit(Request(text(1, 2), answer_tokens=9))
    simulation.step()
    first, second = (simulation.submit(Request(text(*[3] * 40))) for _ in range(2))
    simulation.step()
    assert first.blocks and not second.blocks


def test_a_preempted_sequence_keeps_its_place_while_it_fetches_its_embeddings_again():
    simulation = Simulation(4)
    simulation.submit(Request(text(*[1] * 31), answer_tokens=30))
    newer = simulation.submit(Request(span(b"cat", 31), answer_tokens=30))
    last = simulation.submit(Request(text(*[2] * 31)))
    simulation.step()
    newer.fetched.clear()  # The engine drops embeddings once they are in the KV cache.
    while not simulation.seen["fetched again"]:
        simulation.step()
    assert newer.fetched == {b"cat"} and list(simulation.scheduler.waiting) == [newer, last]
