"""A request's tokens and KV cache blocks, as the scheduler sees them."""

import hashlib
from array import array
from collections.abc import Container, Iterable

import numpy as np
from numpy.typing import NDArray

from tandem_core.contract import BLOCK_TOKENS
from tandem_core.runtime.fairness import NOBODY, Owner
from tandem_decoder.scheduling.prompt import PlacedSpan, Prompt

# A token that the GPU has sampled, and the host has not read yet, has a placeholder in `token_ids`.
# The placeholder is this number minus the token's row in the sampler's result.
FIRST_PLACEHOLDER = -2


class Sequence:
    def __init__(
        self,
        prompt: Prompt,
        namespace: bytes,
        fetched: Container[bytes],
        answer: Iterable[int],
        owner: Owner = NOBODY,
    ) -> None:
        """`fetched` is a live view of the handles whose embeddings the decoder has."""
        self.prompt = prompt
        self.owner = owner
        self.token_ids = [*prompt.token_ids, *answer]
        self.blocks = array("i")  # A step copies all block tables, and an array copies fastest.
        self.num_computed_tokens = 0  # The number of tokens whose keys and values are in `blocks`.
        self.num_uncached_tokens = 0  # Measured once, when the sequence is added to the scheduler.
        self.was_preempted = False
        self.slice_ends_at = 0  # The length at which its time slice ends. Set when it starts.
        self._fetched = fetched
        self._hashes = [hashlib.sha256(namespace).digest()]
        self._unique_ids = np.empty(0, np.int64)
        self._num_tokens_in_unique_ids = 0

    @property
    def num_pending_tokens(self) -> int:
        """The number of tokens left to compute. It is 1 during decode."""
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.prompt.token_ids)

    @property
    def num_missing_blocks(self) -> int:
        return (len(self.token_ids) + BLOCK_TOKENS - 1) // BLOCK_TOKENS - len(self.blocks)

    def add_placeholder(self, row: int) -> None:
        self.token_ids.append(FIRST_PLACEHOLDER - row)

    def drop_placeholder(self) -> None:
        """Does nothing if there is none."""
        if self.token_ids[-1] <= FIRST_PLACEHOLDER:
            self.token_ids.pop()

    def unique_token_ids(self) -> NDArray[np.int64]:
        """Each id once. The sampler asks at every step, so only the new tokens are examined."""
        new_ids = self.token_ids[self._num_tokens_in_unique_ids :]
        self._num_tokens_in_unique_ids = len(self.token_ids)
        if len(new_ids) > 1:
            self._unique_ids = np.union1d(self._unique_ids, new_ids)
        elif new_ids and new_ids[0] not in self._unique_ids:
            self._unique_ids = np.concatenate([self._unique_ids, new_ids])
        return self._unique_ids

    def unfetched_spans(self, start: int) -> list[PlacedSpan]:
        spans = self.prompt.spans_within(start, len(self.prompt))
        return [span for span in spans if span.handle not in self._fetched]

    def block_hash(self, block: int) -> bytes:
        """Hashes everything that a full block's keys and values depend on, with earlier blocks."""
        if len(self._hashes) <= block + 1:
            # Hashing the whole prompt at once is several times faster than block by block.
            self._hash_until(max(block + 1, len(self.prompt) // BLOCK_TOKENS) * BLOCK_TOKENS)
        return self._hashes[block + 1]

    def prefix_hash(self, num_tokens: int) -> bytes:
        """Like `block_hash`, for a prefix that may end inside a block."""
        blocks = num_tokens // BLOCK_TOKENS
        before = self.block_hash(blocks - 1)
        if (start := blocks * BLOCK_TOKENS) == num_tokens:
            return before
        return hashlib.sha256(before + self._block_contents(start, num_tokens)[0]).digest()

    def _hash_until(self, end: int) -> None:
        for content in self._block_contents((len(self._hashes) - 1) * BLOCK_TOKENS, end):
            self._hashes.append(hashlib.sha256(self._hashes[-1] + content).digest())

    def _block_contents(self, start: int, end: int) -> list[bytes]:
        tokens = np.column_stack([self.token_ids[start:end], self.prompt.positions_of(start, end)])
        firsts = range(0, end - start, BLOCK_TOKENS)
        contents = [tokens[first : first + BLOCK_TOKENS].tobytes() for first in firsts]
        for span in self.prompt.spans_within(start, end):
            # Only a span's first block names it, because each hash covers the earlier ones.
            if span.start >= start:
                contents[(span.start - start) // BLOCK_TOKENS] += repr(span).encode()
        return contents
