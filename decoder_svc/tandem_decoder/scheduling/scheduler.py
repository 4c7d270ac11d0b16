"""Chooses the tokens of each step: continuous batching, chunked prefill and preemption."""

from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tandem_core.contract import BLOCK_TOKENS
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.sequence import Sequence


class Chunk:
    """The tokens [start, end) of a sequence, which one step computes."""

    __slots__ = "blocks", "end", "needs_logits", "sequence", "start"

    def __init__(self, sequence: Sequence, start: int, end: int) -> None:
        self.sequence, self.start, self.end = sequence, start, end
        self.blocks = sequence.blocks
        self.needs_logits = end == len(sequence.token_ids)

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
    """First come, first served, except that a short prompt may run beside a long one.

    The pool must be large enough for any one sequence at its maximum length.
    """

    def __init__(
        self,
        pool: BlockPool,
        token_budget: int,
        max_running: int,
        mixed_prefill_budget: int | None = None,
    ) -> None:
        """`mixed_prefill_budget` limits the prefill tokens of a step that also has decodes."""
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.max_running = min(max_running, token_budget)
        self.preemptions = 0
        self.on_preemption: Callable[[Sequence], None] = lambda _: None
        self._alone: _RunAlone | None = None
        self._token_budget = token_budget
        self._mixed_prefill_budget = mixed_prefill_budget or token_budget

    @property
    def has_work(self) -> bool:
        if self._alone:
            return self._alone.is_added
        return bool(self.running or self.waiting)

    @property
    def queued_tokens(self) -> int:
        """Prompt tokens left to compute. Other threads read this, so it copies the lists."""
        pending = [sequence.num_pending_tokens for sequence in list(self.running)]
        waiting = sum(sequence.num_uncached_tokens for sequence in list(self.waiting))
        return waiting + sum(count for count in pending if count > 1)

    def num_cached_tokens(self, sequence: Sequence) -> int:
        return len(self._cached_prefix(sequence)) * BLOCK_TOKENS

    def handles_to_fetch(self, sequence: Sequence) -> list[bytes]:
        spans = sequence.unfetched_spans(self.num_cached_tokens(sequence))
        return list(dict.fromkeys(span.handle for span in spans))

    def add(self, sequence: Sequence) -> None:
        sequence.num_uncached_tokens = len(sequence.token_ids) - self.num_cached_tokens(sequence)
        if self._alone and self._alone.sequence is sequence:
            self._alone.is_added = True
        elif sequence.was_preempted or sequence.num_output_tokens:
            # It has waited once already. It left to get its embeddings again, or it failed over.
            self.waiting.appendleft(sequence)
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Does nothing if the scheduler does not have the sequence."""
        if self._alone and self._alone.sequence is sequence:
            self._alone.on_end()
            self._alone = None
        elif sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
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
                return Step([self._schedule_alone(self._alone.sequence)], [])
            self._resume_others(self._alone)
        self._grow_running()
        missing_embeddings = self._start_waiting() if self.waiting else []
        return Step(self._divide_token_budget(), missing_embeddings)

    def advance(self, chunk: Chunk) -> None:
        """Records that the chunk is launched, so that the next step can be scheduled after it."""
        chunk.sequence.num_computed_tokens = chunk.end

    def cache_blocks(self, chunk: Chunk) -> None:
        """Adds the blocks that a finished chunk has filled to the prefix cache."""
        for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
            self.pool.cache(chunk.blocks[index], chunk.sequence.block_hash(index))

    def _grow_running(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.num_missing_blocks]:
            # A sequence has no blocks if it was preempted here, perhaps by its own turn.
            while sequence.blocks and not self._try_allocate(sequence, []):
                self._preempt_newest()

    def _try_allocate(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Gives the sequence all the blocks that it lacks. Only a new sequence has a `prefix`."""
        num_new = sequence.num_missing_blocks - len(prefix)
        if num_new == 0:
            return True
        blocks = self.pool.allocate(prefix, num_new)
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.num_computed_tokens += len(prefix) * BLOCK_TOKENS
        return True

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._free(sequence)
        sequence.was_preempted = True
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        self.on_preemption(sequence)

    def _start_waiting(self) -> list[Sequence]:
        """Moves sequences from `waiting` to `running`. Returns those that lack embeddings."""
        missing_embeddings: list[Sequence] = []
        # Start a prompt only when a step has room. While it waits, more of it may get cached.
        pending = [sequence.num_pending_tokens for sequence in self.running]
        num_decodes = pending.count(1)
        budget = self._prefill_budget(num_decodes) - (sum(pending) - num_decodes)
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.waiting[0] if budget > 0 else self._short_prompt_to_start_early()
            if sequence is None:
                break
            prefix = self._cached_prefix(sequence)
            if sequence.unfetched_spans(len(prefix) * BLOCK_TOKENS):
                missing_embeddings.append(sequence)
            elif self._try_allocate(sequence, prefix):
                self.running.append(sequence)
                budget -= sequence.num_pending_tokens
            else:
                break
            self.waiting.remove(sequence)
        return missing_embeddings

    def _short_prompt_to_start_early(self) -> Sequence | None:
        """One short prompt may skip the queue, if it is at most half of the running prefill.

        These limits keep a stream of short prompts from starving the long ones.
        """
        prefills = [sequence for sequence in self.running if sequence.num_pending_tokens > 1]
        if len(prefills) != 1:
            return None
        shortest = min(self.waiting, key=lambda sequence: sequence.num_uncached_tokens)
        is_short = 2 * shortest.num_uncached_tokens <= prefills[0].num_pending_tokens
        return shortest if is_short else None

    def _prefill_budget(self, num_decodes: int) -> int:
        if not num_decodes:
            return self._token_budget
        return min(self._token_budget - num_decodes, self._mixed_prefill_budget)

    def _divide_token_budget(self) -> list[Chunk]:
        """Decodes go first. The oldest prefill gets half of the rest, then the shortest follow."""
        decodes, prefills = [], []
        for sequence in self.running:
            if (pending := sequence.num_pending_tokens) == 1:
                decodes.append(_next_chunk(sequence, 1))
            elif pending > 1:
                prefills.append(sequence)
        if not prefills:
            return decodes
        budget = self._prefill_budget(len(decodes))
        counts = {prefills[0]: min(prefills[0].num_pending_tokens, (budget + 1) // 2)}
        budget -= counts[prefills[0]]
        for sequence in sorted(prefills, key=lambda sequence: sequence.num_pending_tokens):
            more = min(sequence.num_pending_tokens - counts.setdefault(sequence, 0), budget)
            counts[sequence] += more
            budget -= more
        return decodes + [_next_chunk(each, count) for each, count in counts.items() if count]

    def _schedule_alone(self, sequence: Sequence) -> Chunk:
        prefix = [] if sequence.blocks else self._cached_prefix(sequence)
        while not self._try_allocate(sequence, prefix):
            self._preempt_newest()
        return _next_chunk(sequence, min(sequence.num_pending_tokens, self._token_budget))

    def _resume_others(self, alone: _RunAlone) -> None:
        self._alone = None
        self.running.append(alone.sequence)
        if len(self.running) > self.max_running:
            self._preempt_newest()
        alone.on_end()

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, because its logits are needed.
        reusable = (len(sequence.token_ids) - 1) // BLOCK_TOKENS
        return self.pool.longest_prefix(map(sequence.block_hash, range(reusable)))

    def _free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.blocks)
        sequence.blocks = array("i")  # A new object, which makes the sequence's chunks stale.
        sequence.num_computed_tokens = 0
        sequence.drop_placeholder()  # If the sequence runs again, it samples that token again.


def _next_chunk(sequence: Sequence, num_tokens: int) -> Chunk:
    start = sequence.num_computed_tokens
    return Chunk(sequence, start, start + num_tokens)
