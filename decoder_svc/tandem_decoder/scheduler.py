"""Which tokens each step computes: continuous batching, chunked prefill and preemption."""

from collections import deque
from dataclasses import dataclass

from tandem_core.contract import BLOCK_TOKENS
from tandem_decoder.blocks import BlockPool
from tandem_decoder.prompt import PlacedSpan
from tandem_decoder.sequence import Sequence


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
    """First come, first served. Each sequence, at its longest, must fit the pool on its own."""

    def __init__(self, pool: BlockPool, token_budget: int, max_running: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._token_budget = token_budget
        self._max_running = min(max_running, token_budget)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def spans_to_fetch(self, sequence: Sequence) -> list[PlacedSpan]:
        return sequence.unfetched_from(len(self._cached_prefix(sequence)) * BLOCK_TOKENS)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Harmless for a sequence that has already left."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._release(sequence)

    def schedule(self) -> Step:
        self._grow_running()
        lacking_rows = self._admit_waiting()
        chunks, budget = [], self._token_budget
        # Decodes go first, so that a long prompt cannot starve a live stream.
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):
            if count := min(sequence.pending, budget):
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
                budget -= count
        return Step(chunks, lacking_rows)

    def commit(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.computed = chunk.end
        for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def _grow_running(self) -> None:
        grown = 0
        while grown < len(self.running):
            sequence = self.running[grown]
            missing = sequence.blocks_needed - len(sequence.blocks)
            if missing and not self.pool.has_room([], missing):
                self._preempt_youngest()
                continue
            if missing:
                sequence.blocks += self.pool.take([], missing)
            grown += 1

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit_waiting(self) -> list[Sequence]:
        lacking_rows = []
        # Blocks are taken only for a prompt that can start now. Until then its prefix may yet grow.
        budget = self._token_budget - sum(sequence.pending for sequence in self.running)
        while self.waiting and budget > 0 and len(self.running) < self._max_running:
            sequence = self.waiting[0]
            prefix = self._cached_prefix(sequence)
            fresh = sequence.blocks_needed - len(prefix)
            if sequence.unfetched_from(len(prefix) * BLOCK_TOKENS):
                lacking_rows.append(self.waiting.popleft())
            elif self.pool.has_room(prefix, fresh):
                sequence.blocks = self.pool.take(prefix, fresh)
                sequence.computed = len(prefix) * BLOCK_TOKENS
                self.running.append(self.waiting.popleft())
                budget -= sequence.pending
            else:
                break
        return lacking_rows

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, as its logits are needed.
        reusable = (len(sequence.token_ids) - 1) // BLOCK_TOKENS
        return self.pool.longest_prefix(map(sequence.block_hash, range(reusable)))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
