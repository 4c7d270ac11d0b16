"""Which tokens each step computes: continuous batching, chunked prefill and preemption."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tandem_core.contract import BLOCK_TOKENS
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import PlacedSpan
from tandem_decoder.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int

    @property
    def reaches_the_end(self) -> bool:
        return self.end == len(self.sequence.token_ids)


@dataclass(frozen=True, slots=True)
class Step:
    chunks: list[Chunk]
    # They counted on a prefix that has been evicted since. The scheduler has let go of them.
    lacking_rows: list[Sequence]


class Scheduler:
    """First come, first served, but that a short prompt may go beside a long one.

    Each sequence, at its longest, must fit the pool on its own.
    """

    def __init__(
        self,
        pool: BlockPool,
        token_budget: int,
        max_running: int,
        beside_answers: int | None = None,
    ) -> None:
        """`beside_answers` is the most prompt tokens in a step that an answer is waiting for."""
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self.on_preemption: Callable[[Sequence], None] = lambda _: None
        self._on_trial: Sequence | None = None  # It is in neither list, and may hold blocks.
        self._token_budget = token_budget
        self._beside_answers = beside_answers or token_budget
        self._max_running = min(max_running, token_budget)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self._on_trial)

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens that are left to compute. Any thread may ask, so the lists are copied."""
        prefills = sum(left for each in list(self.running) if (left := each.pending) > 1)
        return prefills + sum(each.uncached for each in list(self.waiting))

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._cached_prefix(sequence)) * BLOCK_TOKENS

    def spans_to_fetch(self, sequence: Sequence) -> list[PlacedSpan]:
        return sequence.unfetched_from(self.cached_tokens(sequence))

    def add(self, sequence: Sequence) -> None:
        """One that is to run alone must have all its rows, and come after the last such trial."""
        sequence.uncached = len(sequence.token_ids) - self.cached_tokens(sequence)
        if sequence.is_alone:
            self._end_trial()
            self._on_trial = sequence
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Harmless for a sequence that has already left."""
        if sequence is self._on_trial:
            self._on_trial = None
        elif sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def schedule(self) -> Step:
        if self._on_trial and self._on_trial.is_alone:
            return Step([self._chunk_alone(self._on_trial)], [])
        self._end_trial()
        self._grow_running()
        lacking_rows = self._admit_waiting()
        return Step(self._chunks(), lacking_rows)

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.computed = chunk.end
        for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def _grow_running(self) -> None:
        grown = 0
        while grown < len(self.running):
            if self._grow(self.running[grown]):
                grown += 1
            else:
                self._preempt_youngest()

    def _grow(self, sequence: Sequence) -> bool:
        if missing := sequence.blocks_needed - len(sequence.blocks):
            if not self.pool.has_room([], missing):
                return False
            sequence.blocks += self.pool.take([], missing)
        return True

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        self.on_preemption(sequence)

    def _admit_waiting(self) -> list[Sequence]:
        lacking_rows: list[Sequence] = []
        # Blocks are taken only for a prompt that can start now. Until then its prefix may yet grow.
        pending = [sequence.pending for sequence in self.running]
        room = self._token_budget - sum(pending)
        if answers := pending.count(1):
            room -= max(0, self._token_budget - answers - self._beside_answers)
        while self.waiting and len(self.running) < self._max_running:
            sequence = self.waiting[0] if room > 0 else self._short_enough_to_pass()
            if sequence is None:
                break
            prefix = self._cached_prefix(sequence)
            if sequence.unfetched_from(len(prefix) * BLOCK_TOKENS):
                lacking_rows.append(sequence)
            elif self._start(sequence, prefix):
                self.running.append(sequence)
                room -= sequence.pending
            else:
                break
            self.waiting.remove(sequence)
        return lacking_rows

    def _short_enough_to_pass(self) -> Sequence | None:
        """One at a time, and each at most half the last, so that they cannot hold up the queue."""
        prefills = [sequence for sequence in self.running if sequence.pending > 1]
        if len(prefills) != 1:
            return None
        shortest = min(self.waiting, key=lambda sequence: sequence.uncached)
        return shortest if 2 * shortest.uncached <= prefills[0].pending else None

    def _start(self, sequence: Sequence, prefix: list[int]) -> bool:
        fresh = sequence.blocks_needed - len(prefix)
        if not self.pool.has_room(prefix, fresh):
            return False
        sequence.blocks = self.pool.take(prefix, fresh)
        sequence.computed = len(prefix) * BLOCK_TOKENS
        return True

    def _chunks(self) -> list[Chunk]:
        """Decodes go first, then the shortest prompts, but the oldest gets half of what is left."""
        counts = {sequence: 1 for sequence in self.running if sequence.pending == 1}
        budget = self._token_budget - len(counts)
        if counts:
            budget = min(budget, self._beside_answers)
        if prefills := [sequence for sequence in self.running if sequence.pending > 1]:
            counts[prefills[0]] = min(prefills[0].pending, (budget + 1) // 2)
            budget -= counts[prefills[0]]
        for sequence in sorted(prefills, key=lambda sequence: sequence.pending):
            more = min(sequence.pending - counts.setdefault(sequence, 0), budget)
            counts[sequence] += more
            budget -= more
        return [Chunk(s, s.computed, s.computed + count) for s, count in counts.items() if count]

    def _chunk_alone(self, sequence: Sequence) -> Chunk:
        while not (sequence.blocks or self._start(sequence, self._cached_prefix(sequence))):
            self._preempt_youngest()
        while not self._grow(sequence):
            self._preempt_youngest()
        end = sequence.computed + min(sequence.pending, self._token_budget)
        return Chunk(sequence, sequence.computed, end)

    def _end_trial(self) -> None:
        if self._on_trial:
            self.running.append(self._on_trial)
            self._on_trial = None
            if len(self.running) > self._max_running:
                self._preempt_youngest()

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, as its logits are needed.
        reusable = (len(sequence.token_ids) - 1) // BLOCK_TOKENS
        return self.pool.longest_prefix(map(sequence.block_hash, range(reusable)))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
