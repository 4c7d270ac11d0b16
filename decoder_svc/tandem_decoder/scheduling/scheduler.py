"""Chooses the tokens of each step: continuous batching, chunked prefill and preemption."""

from collections.abc import Callable
from dataclasses import dataclass

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.state_slots import StateSlots
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.cache_manager import (
    NO_PREFIX,
    CacheManager,
    Prefix,
    max_running_with,
)
from tandem_decoder.scheduling.fair_share import FairShare
from tandem_decoder.scheduling.sequence import Sequence


class Chunk:
    """The tokens [start, end) of a sequence, which one step computes."""

    __slots__ = "blocks", "end", "needs_logits", "sequence", "start", "state"

    def __init__(self, sequence: Sequence, start: int, end: int) -> None:
        self.sequence, self.start, self.end = sequence, start, end
        self.blocks = sequence.blocks
        self.needs_logits = end == len(sequence.token_ids)
        self.state: StateSlots | None = None

    @property
    def is_stale(self) -> bool:
        """True if the sequence has ended or was preempted since the chunk was scheduled."""
        return self.blocks is not self.sequence.blocks


@dataclass(frozen=True, slots=True)
class Step:
    chunks: list[Chunk]
    # Sequences whose cached prefix was evicted while they waited, so that they lack embeddings.
    # The scheduler has removed them. Add them again after the fetch.
    missing_embeddings: list[Sequence]


@dataclass(slots=True)
class _RunAlone:
    sequence: Sequence  # It is neither in `waiting` nor in `running`.
    until_length: int
    on_end: Callable[[], object]
    is_added: bool = False


class Scheduler:
    """Serves tenants in turn, and a tenant's requests in order. A short one may pass a long one.

    The pool must be large enough for any one sequence at its maximum length.
    """

    def __init__(
        self,
        pool: BlockPool,
        token_budget: int,
        max_running: int,
        mixed_prefill_budget: int | None = None,
        state_slots: int = 0,
    ) -> None:
        """`mixed_prefill_budget` limits the prefill tokens of a step that also has decodes."""
        self.pool = pool
        self.caches = CacheManager(pool, state_slots)
        self.running: list[Sequence] = []  # Oldest first.
        self.max_running = min(max_running, token_budget)
        if state_slots:
            self.max_running = min(self.max_running, max_running_with(state_slots))
        self.preemptions = 0  # Counts those for lack of blocks. One for a slot costs little.
        self.on_preemption: Callable[[Sequence], None] = lambda _: None
        self._shares = FairShare(self.max_running, pool.size * BLOCK_TOKENS)
        self._alone: _RunAlone | None = None
        self._token_budget = token_budget
        self._mixed_prefill_budget = mixed_prefill_budget or token_budget

    @property
    def waiting(self) -> list[Sequence]:
        """A copy. Other threads read this, so it copies each collection before it iterates."""
        return [each for queue in list(self._shares.waiting.values()) for each in list(queue)]

    @property
    def has_work(self) -> bool:
        if self._alone:
            return self._alone.is_added
        return bool(self.running or self._shares.waiting)

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens left to compute. Other threads read this, so it copies the lists."""
        pending = [sequence.num_pending_tokens for sequence in list(self.running)]
        waiting = sum(sequence.num_uncached_tokens for sequence in self.waiting)
        return waiting + sum(count for count in pending if count > 1)

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return self.caches.cached_prefix(sequence).num_tokens

    def handles_to_fetch(self, sequence: Sequence) -> list[bytes]:
        spans = sequence.unfetched_spans(self.num_cached_tokens(sequence))
        return list(dict.fromkeys(span.handle for span in spans))

    def add(self, sequence: Sequence) -> None:
        sequence.num_uncached_tokens = len(sequence.token_ids) - self.num_cached_tokens(sequence)
        if self._alone and self._alone.sequence is sequence:
            self._alone.is_added = True
        else:
            # It has waited once already, if it left to get its embeddings again or failed over.
            has_waited = sequence.was_preempted or sequence.num_output_tokens > 0
            self._shares.enqueue(sequence, is_first=has_waited)

    def remove(self, sequence: Sequence) -> None:
        """Does nothing if the scheduler does not have the sequence."""
        if self._alone and self._alone.sequence is sequence:
            self._alone.on_end()
            self._alone = None
        elif sequence in self.running:
            self._stop(sequence)
        else:
            self._shares.dequeue(sequence)
        self._free(sequence)

    def run_alone(self, sequence: Sequence, num_tokens: int, on_end: Callable[[], object]) -> None:
        """Pauses all other sequences until this one has `num_tokens` more tokens, or is removed.

        Call this before `add`, for one sequence at a time. The sequence needs all its embeddings.
        """
        self._alone = _RunAlone(sequence, len(sequence.token_ids) + num_tokens, on_end)

    def is_alone(self, sequence: Sequence) -> bool:
        if not self._alone or self._alone.sequence is not sequence:
            return False
        return len(sequence.token_ids) < self._alone.until_length

    def schedule(self) -> Step:
        if not self.has_work:
            return Step([], [])
        if self._alone:
            if self.is_alone(self._alone.sequence):
                return Step(self._with_states([self._schedule_alone(self._alone.sequence)]), [])
            self._resume_others(self._alone)
        self._grow_running()
        missing_embeddings = self._start_waiting() if self._shares.waiting else []
        return Step(self._with_states(self._divide_token_budget()), missing_embeddings)

    def advance(self, chunk: Chunk) -> None:
        """Records that the chunk is launched, so that the next step can be scheduled after it."""
        chunk.sequence.num_computed_tokens = chunk.end

    def cache_blocks(self, chunk: Chunk) -> None:
        """Adds the blocks and the states of a finished chunk to the prefix cache."""
        self.caches.cache(chunk.sequence, chunk.start, chunk.end, chunk.state)

    def preempt(self, sequence: Sequence) -> None:
        """Its full blocks and saved states stay in the prefix cache, until they are evicted."""
        self._stop(sequence)
        self._free(sequence)
        sequence.was_preempted = True
        self._shares.enqueue(sequence, is_first=True)
        self.on_preemption(sequence)

    def _with_states(self, chunks: list[Chunk]) -> list[Chunk]:
        if self.caches.states.size:
            for chunk in chunks:
                chunk.state = self.caches.slots_for(chunk.sequence, chunk.start, chunk.end)
        return chunks

    def _grow_running(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.num_missing_blocks]:
            # A sequence has no blocks if it was preempted here, perhaps by its own turn.
            while sequence.blocks and not self.caches.allocate(sequence):
                self._preempt_any()

    def _start(self, sequence: Sequence) -> None:
        self.running.append(sequence)
        self._shares.record_start(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._shares.record_stop(sequence)

    def _preempt_any(self) -> None:
        self.preemptions += 1
        self.preempt(self._shares.victim_for_growth() or self.running[-1])

    def _start_waiting(self) -> list[Sequence]:
        """Moves sequences from `waiting` to `running`. Returns those that lack embeddings."""
        missing_embeddings: list[Sequence] = []
        # Start a prompt only when a step has room beside its tenant's other prompts. While it
        # waits, more of it may get cached.
        prefill_tokens, num_decodes = dict.fromkeys(self._shares.waiting, 0), 0
        for running in self.running:
            if (pending := running.num_pending_tokens) == 1:
                num_decodes += 1
            elif running.owner.tenant in prefill_tokens:
                prefill_tokens[running.owner.tenant] += pending
        budget = self._prefill_budget(num_decodes)
        while tenants := [each for each in self._shares.waiting if each in prefill_tokens]:
            tenant = self._shares.next_tenant(tenants)
            if prefill_tokens[tenant] < budget:
                sequence = self._shares.next_of(self._shares.waiting[tenant])
            else:
                sequence = self._short_prompt_to_start_early(tenant)
            if sequence is None or not self._can_get_slot(sequence):
                del prefill_tokens[tenant]
                continue
            prefix = self.caches.cached_prefix(sequence)
            if self.caches.will_have_more(sequence, prefix):
                del prefill_tokens[tenant]  # So a request's choices compute their prompt only once.
                continue
            if sequence.unfetched_spans(prefix.num_tokens):
                missing_embeddings.append(sequence)
            elif self._make_room(sequence, prefix):
                self._start(sequence)
                prefill_tokens[tenant] += sequence.num_pending_tokens
            else:
                break  # Others must not take the blocks that it is waiting for.
            self._shares.dequeue(sequence)
        return missing_embeddings

    def _can_get_slot(self, sequence: Sequence) -> bool:
        has_free_slot = len(self.running) < self.max_running
        return has_free_slot or self._shares.victim_for(sequence, needs_slot=True) is not None

    def _make_room(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Preempts those that have more than their share, until it has a slot and its blocks."""
        while True:
            needs_slot = len(self.running) >= self.max_running
            if not needs_slot and self.caches.allocate(sequence, prefix):
                return True
            if (victim := self._shares.victim_for(sequence, needs_slot=needs_slot)) is None:
                return False
            self.preemptions += not needs_slot
            self.preempt(victim)

    def _short_prompt_to_start_early(self, tenant: bytes) -> Sequence | None:
        """One short prompt may skip its tenant's queue, if it is at most half of the prefill.

        These limits keep a stream of short prompts from starving the long ones.
        """
        pending = [each.num_pending_tokens for each in self._shares.running.get(tenant, ())]
        if len(pending) - pending.count(1) != 1:
            return None
        limit = max(pending) // 2
        short = [each for each in self._shares.waiting[tenant] if each.num_uncached_tokens <= limit]
        return self._shares.next_of(sorted(short, key=lambda each: each.num_uncached_tokens))

    def _prefill_budget(self, num_decodes: int) -> int:
        if not num_decodes:
            return self._token_budget
        return min(self._token_budget - num_decodes, self._mixed_prefill_budget)

    def _divide_token_budget(self) -> list[Chunk]:
        """Decodes go first. Tenants with prefills get equal parts of the rest."""
        chunks = []
        prefills: dict[bytes, list[Sequence]] = {}
        for sequence in self.running:
            if (pending := sequence.num_pending_tokens) == 1:
                chunks.append(_next_chunk(sequence, 1))
            elif pending > 1:
                prefills.setdefault(sequence.owner.tenant, []).append(sequence)
        if prefills:
            wanted = [sum(each.num_pending_tokens for each in own) for own in prefills.values()]
            # A short prompt's first token should not wait for a large chunk of another tenant's.
            enough = max(len(wanted) * min(wanted), self._mixed_prefill_budget)
            budgets = _equal_parts(min(self._prefill_budget(len(chunks)), enough), wanted)
            for own, budget in zip(prefills.values(), budgets, strict=True):
                chunks += _prefill_chunks(own, budget)
        return chunks

    def _schedule_alone(self, sequence: Sequence) -> Chunk:
        prefix = NO_PREFIX if sequence.blocks else self.caches.cached_prefix(sequence)
        while not self.caches.allocate(sequence, prefix):
            self._preempt_any()
        return _next_chunk(sequence, min(sequence.num_pending_tokens, self._token_budget))

    def _resume_others(self, alone: _RunAlone) -> None:
        self._alone = None
        self._start(alone.sequence)
        if len(self.running) > self.max_running:
            self._preempt_any()
        alone.on_end()

    def _free(self, sequence: Sequence) -> None:
        self.caches.free(sequence)
        sequence.drop_placeholder()  # If the sequence runs again, it samples that token again.


def _next_chunk(sequence: Sequence, num_tokens: int) -> Chunk:
    start = sequence.num_computed_tokens
    return Chunk(sequence, start, start + num_tokens)


def _equal_parts(total: int, wanted: list[int]) -> list[int]:
    """Nobody gets more than it wants. What cannot be divided equally goes to the first ones."""
    parts = [0] * len(wanted)
    while total and (unmet := [at for at, part in enumerate(parts) if part < wanted[at]]):
        equal_part = max(1, total // len(unmet))
        for at in unmet:
            more = min(equal_part, wanted[at] - parts[at], total)
            parts[at] += more
            total -= more
    return parts


def _prefill_chunks(prefills: list[Sequence], budget: int) -> list[Chunk]:
    """The oldest prefill gets half of the budget, and then the shortest follow."""
    counts = {prefills[0]: min(prefills[0].num_pending_tokens, (budget + 1) // 2)}
    budget -= counts[prefills[0]]
    for sequence in sorted(prefills, key=lambda sequence: sequence.num_pending_tokens):
        more = min(sequence.num_pending_tokens - counts.setdefault(sequence, 0), budget)
        counts[sequence] += more
        budget -= more
    return [_next_chunk(each, count) for each, count in counts.items() if count]
