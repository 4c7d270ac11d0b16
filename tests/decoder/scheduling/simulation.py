"""Runs the scheduler with a fake model, whose KV cache records its inputs."""

from collections import Counter

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.state_slots import NO_STATE
from tandem_core.runtime.fairness import NOBODY
from tandem_core.v1.decoder_pb2 import PromptSegment
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.scheduling.sequence import Sequence


def text(*token_ids):
    return PromptSegment(tokens={"token_ids": token_ids})


def shared(segment):
    """Marks the segment's end as that of a prefix which later prompts may share."""
    segment.prefix_ends.append(len(segment.tokens.token_ids) or segment.span.shape.rows)
    return segment


def span(handle, rows, **fields):
    return PromptSegment(span={"handle": handle, "shape": {"rows": rows}, "advance": rows} | fields)


class Request(Sequence):
    def __init__(self, *segments, namespace=b"", answer_tokens=1, owner=NOBODY):
        self.namespace, self.fetched, self.answer_tokens = namespace, set(), answer_tokens
        super().__init__(Prompt.of(segments), namespace, self.fetched, [], owner)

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
    def __init__(self, blocks, token_budget=256, max_running=8, mixed_prefill_budget=None, slots=0):
        self.scheduler = Scheduler(
            BlockPool(blocks), token_budget, max_running, mixed_prefill_budget, slots
        )
        self.token_budget, self.max_running = token_budget, max_running
        self.cache, self.open, self.alone, self.seen = {}, [], [], Counter()
        self.states = {NO_STATE: None}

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
        states = [chunk.state for chunk in step.chunks if chunk.state]
        written = [slot for each in states for slot in (each.own, *dict(each.saves).values())]
        assert len(written) == len(set(written))
        assert not any(each.source in written for each in states if each.source != each.own)
        for chunk in step.chunks:
            if chunk.state:
                self._compute_state(chunk)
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
        states = self.scheduler.caches.states
        slots = [*states.free_blocks, *states.cached_blocks, *states.ref_counts]
        assert sorted(slots) == list(range(states.size))
        assert self.open or not states.ref_counts
        self.seen["shared"] += any(count > 1 for count in pool.ref_counts.values())

    def _compute_state(self, chunk):
        (source, own, saves), after = chunk.state, [None, *chunk.sequence.histories()]
        assert self.states[source] == after[chunk.start], "a chunk starts from another's state"
        self.states |= {slot: after[tokens] for tokens, slot in [*saves, (chunk.end, own)]}
        if source not in (own, NO_STATE):
            self.seen["restored"] += 1
            block, tokens = divmod(chunk.start, BLOCK_TOKENS)
            for offset in range(tokens):  # The model restores this partial block.
                assert self.scheduler.pool.ref_counts[chunk.blocks[block]] == 1
                self.cache[chunk.blocks[block], offset] = after[block * BLOCK_TOKENS + offset + 1]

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
