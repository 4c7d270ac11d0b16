"""One request's progress through the KV cache."""

import hashlib
from collections.abc import Container, Iterable

from tandem_core.contract import BLOCK_TOKENS
from tandem_decoder.scheduling.prompt import PlacedSpan, Prompt


class Sequence:
    def __init__(
        self, prompt: Prompt, namespace: bytes, fetched: Container[bytes], answer: Iterable[int]
    ) -> None:
        self.prompt = prompt
        self.token_ids = [*prompt.token_ids, *answer]
        self.blocks: list[int] = []
        self.computed = 0  # Tokens whose keys and values are in `blocks`.
        self.alone_until = 0  # On trial, no other sequence runs until it has this many tokens.
        self.uncached = 0  # Tokens that it had left to compute when it joined the queue.
        self._fetched = fetched
        self._hashes = [hashlib.sha256(namespace).digest()]

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def is_alone(self) -> bool:
        return len(self.token_ids) < self.alone_until

    @property
    def answer_length(self) -> int:
        return len(self.token_ids) - len(self.prompt)

    @property
    def blocks_needed(self) -> int:
        return -(-len(self.token_ids) // BLOCK_TOKENS)

    def unfetched_from(self, start: int) -> list[PlacedSpan]:
        spans = self.prompt.spans_within(start, len(self.prompt))
        return [span for span in spans if span.handle not in self._fetched]

    def block_hash(self, block: int) -> bytes:
        """Covers all that a full block's keys and values depend on, its predecessors included."""
        while len(self._hashes) <= block + 1:
            start = (len(self._hashes) - 1) * BLOCK_TOKENS
            end = start + BLOCK_TOKENS
            content = (
                self.token_ids[start:end],
                self.prompt.positions_of(start, end),
                [(span.handle, span.start) for span in self.prompt.spans_within(start, end)],
            )
            self._hashes.append(hashlib.sha256(self._hashes[-1] + repr(content).encode()).digest())
        return self._hashes[block + 1]
