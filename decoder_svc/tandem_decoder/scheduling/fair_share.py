"""Decides which sequence starts next, and which one is preempted for it.

Tenants are compared by dominant resource fairness. A tenant's share is its part of the running
slots or its part of the KV cache, whichever is larger. The requests of one tenant are compared by
how many of their choices are running.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable

from tandem_core.runtime.fairness import Owner
from tandem_decoder.scheduling.sequence import Sequence

# A tenant's only sequence runs for a time slice before another tenant may preempt it. The slice
# grows with the sequence, because a preemption may cost all of its tokens.
_SLICE_TOKENS, _SLICE_SHARE_OF_LENGTH = 32, 1 / 8


class FairShare:
    def __init__(self, slots: int, cache_tokens: int) -> None:
        # No tenant has an empty entry. The tenant that was served last is last in `waiting`.
        self.waiting: dict[bytes, deque[Sequence]] = {}
        self.running: dict[bytes, list[Sequence]] = {}  # Oldest first.
        self._running_choices: Counter[Owner] = Counter()
        self._slots = slots
        self._cache_tokens = cache_tokens

    def enqueue(self, sequence: Sequence, *, is_first: bool) -> None:
        """`is_first` puts it before its own tenant's sequences only."""
        queue = self.waiting.setdefault(sequence.owner.tenant, deque())
        queue.insert(0 if is_first else len(queue), sequence)

    def dequeue(self, sequence: Sequence) -> None:
        """Does nothing if the sequence is not waiting."""
        if sequence in (queue := self.waiting.get(sequence.owner.tenant, deque())):
            queue.remove(sequence)
            if not queue:
                del self.waiting[sequence.owner.tenant]

    def record_start(self, sequence: Sequence) -> None:
        length = len(sequence.token_ids)
        sequence.slice_ends_at = length + _SLICE_TOKENS + int(length * _SLICE_SHARE_OF_LENGTH)
        self.running.setdefault(sequence.owner.tenant, []).append(sequence)
        self._running_choices[sequence.owner] += 1
        self._end_turn(sequence.owner.tenant)

    def record_stop(self, sequence: Sequence) -> None:
        owner = sequence.owner
        self.running[owner.tenant].remove(sequence)
        if not self.running[owner.tenant]:
            del self.running[owner.tenant]
        self._running_choices[owner] -= 1
        if not self._running_choices[owner]:
            del self._running_choices[owner]
        self._end_turn(owner.tenant)

    def next_tenant(self, tenants: list[bytes]) -> bytes:
        if len(tenants) == 1:
            return tenants[0]
        return min(tenants, key=lambda tenant: self._share(self.running.get(tenant, ())))

    def next_of(self, waiting: Iterable[Sequence]) -> Sequence | None:
        """The first sequence of the request that has the fewest choices running."""
        best, fewest = None, self._slots + 1
        for sequence in waiting:
            if not (count := self._running_choices.get(sequence.owner, 0)):
                return sequence
            if count < fewest:
                best, fewest = sequence, count
        return best

    def victim_for_growth(self) -> Sequence | None:
        """A sequence to preempt when the KV cache is full. None if no tenant has more than one."""
        several = [running for running in self.running.values() if len(running) > 1]
        return self._least_needed(max(several, key=self._share)) if several else None

    def victim_for(self, waiting: Sequence, *, needs_slot: bool) -> Sequence | None:
        """A sequence that must make room for `waiting`, if there is one.

        The victim's tenant or request keeps at least as much as the other then has. So it cannot
        take the place back.
        """
        own = self.running.get(waiting.owner.tenant, [])
        others = [running for running in self.running.values() if running is not own]
        must_keep = len(own) + 1 if needs_slot else 1
        if larger := [running for running in others if len(running) > must_keep]:
            largest = max(larger, key=self._share)
            victim = self._least_needed(largest)
            kept = [sequence for sequence in largest if sequence is not victim]
            if not own or self._share(kept) >= self._share([*own, waiting]):
                return victim
        if own:
            victim, choices = self._least_needed(own), self._running_choices
            return victim if choices[victim.owner] > choices[waiting.owner] + 1 else None
        return next((only for [only] in others if len(only.token_ids) >= only.slice_ends_at), None)

    def _least_needed(self, running: list[Sequence]) -> Sequence:
        """The newest choice of the request that has the most."""
        if len(self._running_choices) == sum(map(len, self.running.values())):
            return running[-1]  # The usual case, in which every request has one choice.
        return max(reversed(running), key=lambda sequence: self._running_choices[sequence.owner])

    def _share(self, sequences: Collection[Sequence]) -> float:
        tokens = sum(len(sequence.token_ids) for sequence in sequences)
        return max(len(sequences) / self._slots, tokens / self._cache_tokens)

    def _end_turn(self, tenant: bytes) -> None:
        if tenant in self.waiting:
            self.waiting[tenant] = self.waiting.pop(tenant)
