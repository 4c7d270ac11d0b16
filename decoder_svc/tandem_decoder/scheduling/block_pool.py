"""Allocates KV blocks or the slots of states, and finds them by their hash for prefix caching."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Every block is in exactly one of `free_blocks`, `cached_blocks` and `ref_counts`."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that blocks whose memory is already resident are used first.
        self.free_blocks = list(reversed(range(size)))
        # No sequence uses these, but a new one may reuse them. Least recently used first.
        self.cached_blocks: OrderedDict[int, None] = OrderedDict()
        self.ref_counts: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def longest_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            # A single look-up, because the event loop calls this while the engine evicts blocks.
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def can_allocate(self, reused: Sequence[int], num_new: int) -> bool:
        num_reused = sum(block in self.cached_blocks for block in reused)
        return num_new + num_reused <= len(self.free_blocks) + len(self.cached_blocks)

    def allocate(self, reused: Sequence[int], num_new: int) -> list[int] | None:
        """Returns the `reused` blocks and then `num_new` new ones, or None if there are too few."""
        if not self.can_allocate(reused, num_new):
            return None
        for block in reused:
            self.cached_blocks.pop(block, None)
        blocks = list(reused) + [self._pop_free_or_evict() for _ in range(num_new)]
        self.ref_counts.update(blocks)
        return blocks

    def cache(self, block: int, block_hash: bytes) -> None:
        """Adds a full block to the prefix cache, unless a block with this hash is in use."""
        # An unused copy is replaced, or it could be evicted while this one is still in use.
        if (copy := self._block_of.get(block_hash, block)) in self.cached_blocks:
            self.evict([copy])
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def uncache(self, blocks: Sequence[int]) -> None:
        """Removes allocated blocks from the prefix cache."""
        for block in blocks:
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]

    def evict(self, blocks: Sequence[int]) -> None:
        """Removes cached blocks from the prefix cache, whether or not they are allocated."""
        self.allocate(blocks, 0)
        self.uncache(blocks)
        self.free(blocks)

    def touch(self, blocks: Sequence[int]) -> None:
        """Makes cached blocks the most recently used. The first will be evicted last."""
        self.allocate(blocks, 0)
        self.free(blocks)

    def free(self, blocks: Sequence[int]) -> None:
        # The last block should be evicted first, because it is useless without the earlier ones.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] > 0:
                continue
            del self.ref_counts[block]
            if block in self._hash_of:
                self.cached_blocks[block] = None
            else:
                self.free_blocks.append(block)

    def _pop_free_or_evict(self) -> int:
        if self.free_blocks:
            return self.free_blocks.pop()
        block, _ = self.cached_blocks.popitem(last=False)
        self.uncache([block])
        return block
