"""The scheduler and the block pool, with a fake model whose KV cache records its inputs."""

import random
from collections import Counter

import pytest

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.scheduling.sequence import Sequence


def text(*token_ids):
    return PromptSegment(tokens={"token_ids": token_ids})


def span(handle, rows, **fields):
    return PromptSegment(span={"handle": handle, "shape": {"rows": rows}, "advance": rows} | fields)


class Request(Sequence):
    def __init__(self, *segments, namespace=b"", answer_tokens=1):
        self.namespace, self.fetched, self.answer_tokens = namespace, set(), answer_tokens
        super().__init__(Prompt.of(segments), namespace, self.fetched, [])

    def histories(self):
        """For each token, a stand-in for its keys and values: a hash of all that they depend on."""
        history, positions = hash(self.namespace), self.prompt.positions_of(0, len(self.token_ids))
        rows = {
            at: (s.handle, at - s.start) for s in self.prompt.spans for at in range(s.start, s.end)
        }
        for at, token_id in enumerate(self.token_ids):
            history = hash((history, token_id, *positions[at], rows.get(at)))
            yield history


class Simulation:
    def __init__(self, blocks, token_budget=256, max_running=8, mixed_prefill_budget=None):
        self.scheduler = Scheduler(
            BlockPool(blocks), token_budget, max_running, mixed_prefill_budget
        )
        self.token_budget, self.max_running = token_budget, max_running
        self.cache, self.open, self.alone, self.seen = {}, [], [], Counter()

    def submit(self, request):
        request.fetched.update(self.scheduler.handles_to_fetch(request))
        self.scheduler.add(request)
        if request not in self.open:
            self.open.append(request)
        return request

    def submit_alone(self, request):
        request.fetched.update(span.handle for span in request.prompt.spans)
        self.alone.append(request)
        self.scheduler.run_alone(request, 3, on_end=self.alone.clear)
        self.submit(request)

    def close(self, request):
        self.scheduler.remove(request)
        self.open.remove(request)

    def step(self):
        step = self.scheduler.schedule()
        assert step.chunks or step.missing_embeddings or not self.open, (
            "there is work, but no progress"
        )
        assert sum(chunk.end - chunk.start for chunk in step.chunks) <= self.token_budget
        assert len(self.scheduler.running) <= self.max_running
        for request in filter(self.scheduler.is_alone, self.open):
            assert [chunk.sequence for chunk in step.chunks] == [request]
            self.seen["ran alone"] += 1
        for chunk in step.chunks:
            self._compute(chunk)
        for chunk in step.chunks:
            self.scheduler.advance(chunk)
            self.scheduler.cache_blocks(chunk)
            request = chunk.sequence
            if chunk.needs_logits:
                request.token_ids.append(list(request.histories())[-1] % 3)
                if request.num_output_tokens == request.answer_tokens:
                    self.seen["finished"] += 1
                    self.close(request)
        for request in step.missing_embeddings:
            self.seen["fetched again"] += 1
            self.submit(request)
        return step

    def run(self, request):
        """Returns how many tokens came from the cache."""
        self.submit(request)
        cached = self.step().chunks[0].start
        while self.open:
            self.step()
        return cached

    def check_every_block_is_accounted_for(self):
        pool = self.scheduler.pool
        assert sorted([*pool.free_blocks, *pool.cached_blocks, *pool.ref_counts]) == list(
            range(pool.size)
        )
        assert pool.ref_counts == Counter(b for request in self.open for b in request.blocks)
        assert not any(request.blocks for request in self.scheduler.waiting)
        self.seen["shared"] += any(count > 1 for count in pool.ref_counts.values())

    def _compute(self, chunk):
        request = chunk.sequence
        for placed in request.prompt.spans_within(chunk.start, chunk.end):
            assert placed.handle in request.fetched
        for at, history in zip(range(chunk.end), request.histories(), strict=False):
            block, offset = request.blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS
            if at >= chunk.start:
                assert self.scheduler.pool.ref_counts[block] == 1, "a shared block was written"
                self.cache[block, offset] = history
            assert self.cache[block, offset] == history, "a token attends to another's keys"


def random_request(rng):
    """There are few pieces, so prompts often have equal or nearly equal prefixes."""
    pieces = [
        *(text(*[token] * count) for token in (0, 1) for count in (3, 16)),
        *(span(handle, 20) for handle in (b"cat", b"dog")),
        span(b"cat", 20, advance=2),
    ]
    segments = rng.choices(pieces, k=rng.randint(1, 4))
    return Request(*segments, namespace=rng.choice([b"a", b"b"]), answer_tokens=rng.randint(1, 40))


def test_every_block_is_accounted_for_and_holds_what_its_readers_expect():
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        limits = rng.choice([1, 5, 16, 64]), rng.randint(1, 8), rng.choice([None, 1, 6])
        simulation = Simulation(rng.randint(8, 30), *limits)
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
