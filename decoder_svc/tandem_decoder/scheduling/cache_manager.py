"""Allocates, hashes and frees all that layers cache: KV blocks, and the slots of states.

Keys and values can be reused up to any block. A state cannot be rewound, so a model with states
reuses a prefix only up to a token after which its state was saved.
"""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.model.state_slots import NO_STATE, StateSlots
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.prompt import Prompt
from tandem_decoder.scheduling.sequence import Sequence

# A prompt with many images must not evict every other saved state.
_MAX_SAVES_IN_A_PROMPT = 8
# A state is also saved where a prompt leaves the cached blocks, if this many tokens were lost.
_MIN_LOST_TOKENS = 4 * BLOCK_TOKENS
# Running sequences leave at least this share of the slots to saved states.
_SAVED_SHARE = 1 / 4


class Prefix(NamedTuple):
    """The start of a sequence that the caches have."""

    blocks: list[int]  # Only full ones. A saved state has its own copy of a partial block.
    num_tokens: int = 0
    slot: int = NO_STATE
    num_tokens_in_blocks: int = 0  # With states, the cached blocks may go further than the prefix.


NO_PREFIX = Prefix([])


@dataclass(slots=True)
class _HeldStates:
    own: int
    prefix: Prefix
    to_save: dict[int, bytes]  # The hash of each prefix whose state it has yet to save, by length.
    hashes: list[bytes]  # Of all the states that it reuses or saves, longest prefix first.
    # Saved states that an unfinished step reads or writes. They must not be evicted.
    pinned: list[int] = field(default_factory=list)


class CacheManager:
    def __init__(self, blocks: BlockPool, state_slots: int) -> None:
        """`state_slots` is 0 for a model without states."""
        self.blocks = blocks
        self.states = BlockPool(state_slots)
        self._held: dict[Sequence, _HeldStates] = {}
        # For each slot that has held a saved state: its tokens, and its last full block's hash.
        self._saved: dict[int, tuple[int, bytes]] = {}

    def cached_prefix(self, sequence: Sequence) -> Prefix:
        """The event loop calls this too, while the engine changes the caches."""
        # The last token is always computed, because its logits are needed.
        reusable = len(sequence.token_ids) - 1
        hashes = map(sequence.block_hash, range(reusable // BLOCK_TOKENS))
        blocks = self.blocks.longest_prefix(hashes)
        in_blocks = len(blocks) * BLOCK_TOKENS
        if not self.states.size:
            return Prefix(blocks, in_blocks)
        reusable = min(reusable, in_blocks + BLOCK_TOKENS - 1)
        lengths = {
            tokens
            for tokens, block_hash in list(self._saved.values())
            if tokens <= reusable and block_hash == _last_block_hash(sequence, tokens)
        }
        for tokens in sorted(lengths, reverse=True):
            if found := self.states.longest_prefix([sequence.prefix_hash(tokens)]):
                return Prefix(blocks[: tokens // BLOCK_TOKENS], tokens, found[0], in_blocks)
        return Prefix([], 0, NO_STATE, in_blocks)

    def will_have_more(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Whether a running sequence is about to save the state after a longer prefix."""
        return any(
            prefix.num_tokens < tokens < len(sequence.token_ids)
            and sequence.prefix_hash(tokens) == prefix_hash
            for held in self._held.values()
            for tokens, prefix_hash in held.to_save.items()
        )

    def allocate(self, sequence: Sequence, prefix: Prefix = NO_PREFIX) -> bool:
        """Gives the sequence all that it lacks, or nothing. Only a new sequence has a `prefix`."""
        num_new = sequence.num_missing_blocks - len(prefix.blocks)
        if num_new == 0:
            return True
        needs_state = self.states.size and not sequence.blocks
        sources = [] if prefix.slot == NO_STATE else [prefix.slot]
        if needs_state and not self.states.can_allocate(sources, 1):
            return False
        blocks = self.blocks.allocate(prefix.blocks, num_new)
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.num_computed_tokens += prefix.num_tokens
        if needs_state and (slots := self.states.allocate(sources, 1)):
            lengths = _lengths_to_save(sequence.prompt, prefix)
            to_save = {tokens: sequence.prefix_hash(tokens) for tokens in lengths}
            hashes = [*reversed(to_save.values()), sequence.prefix_hash(prefix.num_tokens)]
            self._held[sequence] = _HeldStates(slots[-1], prefix, to_save, hashes, sources)
        return True

    def slots_for(self, sequence: Sequence, start: int, end: int) -> StateSlots:
        """Call this once for each chunk. A state is not saved if all slots are in use."""
        held, saves = self._held[sequence], []
        for tokens, prefix_hash in reversed(held.to_save.items()):
            is_new = start < tokens <= end and not self.states.longest_prefix([prefix_hash])
            if is_new and (slots := self.states.allocate([], 1)):
                held.pinned += slots
                saves.append((tokens, slots[0]))
        source = held.prefix.slot if start == held.prefix.num_tokens else held.own
        return StateSlots(source, held.own, saves[::-1])

    def cache(self, sequence: Sequence, start: int, end: int, state: StateSlots | None) -> None:
        """Adds the blocks and the states of a finished chunk to the prefix cache."""
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self.blocks.cache(sequence.blocks[index], sequence.block_hash(index))
        if state is None:
            return
        held = self._held[sequence]
        if state.source not in (state.own, NO_STATE):
            self._unpin(held, state.source)
        for tokens, slot in state.saves:
            self.states.cache(slot, held.to_save[tokens])
            self._saved[slot] = tokens, _last_block_hash(sequence, tokens)
            self._unpin(held, slot)
        if held.to_save:
            held.to_save = {tokens: each for tokens, each in held.to_save.items() if tokens > end}

    def uncache(self, sequence: Sequence) -> None:
        """Removes all that a running sequence has cached or reused from the prefix cache."""
        self.blocks.uncache(sequence.blocks)
        if held := self._held.get(sequence):
            self.states.evict(self._saved_slots(held))

    def free(self, sequence: Sequence) -> None:
        """A step in flight may still write these. That ends before any later step uses them."""
        self.blocks.free(sequence.blocks)
        sequence.blocks = array("i")  # A new object, which makes the sequence's chunks stale.
        sequence.num_computed_tokens = 0
        if held := self._held.pop(sequence, None):
            self.states.free([held.own, *held.pinned])
            # A follow-up comes after the answer, which may end long after the states were saved.
            self.states.touch(self._saved_slots(held))

    def _unpin(self, held: _HeldStates, slot: int) -> None:
        held.pinned.remove(slot)
        self.states.free([slot])

    def _saved_slots(self, held: _HeldStates) -> list[int]:
        return [slot for each in held.hashes for slot in self.states.longest_prefix([each])]


def max_running_with(state_slots: int) -> int:
    return int(state_slots * (1 - _SAVED_SHARE))


def _last_block_hash(sequence: Sequence, num_tokens: int) -> bytes:
    return sequence.block_hash(num_tokens // BLOCK_TOKENS - 1)


def _lengths_to_save(prompt: Prompt, cached: Prefix) -> list[int]:
    lengths = list(prompt.prefix_ends)
    # A chat's last prefix ends a few tokens before the prompt does, which is near enough.
    if len(prompt) - 1 >= (lengths[-1] + BLOCK_TOKENS if lengths else 1):
        lengths.append(len(prompt) - 1)
    # The first is usually the system text, which the most prompts share.
    lengths = lengths[:1] + lengths[1:][1 - _MAX_SAVES_IN_A_PROMPT :]
    shared = cached.num_tokens_in_blocks
    nearest = max(each for each in (cached.num_tokens, *lengths, 0) if each <= shared)
    if shared - nearest >= _MIN_LOST_TOKENS:
        lengths.append(shared)
    return sorted(each for each in lengths if each > cached.num_tokens)
