"""Who holds each block of the KV cache, and which ones can be found again by their content."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Every block is in exactly one of `blank`, `idle` and `holders`."""

    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that memory which is already resident is used before any that is not.
        self.blank = list(reversed(range(size)))
        self.idle: OrderedDict[int, None] = OrderedDict()  # Reusable, least recently used first.
        self.holders: Counter[int] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def longest_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for content in hashes:
            # One look-up, since the event loop also asks while the engine evicts.
            if (block := self._block_of.get(content)) is None:
                break
            blocks.append(block)
        return blocks

    def has_room(self, reused: Sequence[int], fresh: int) -> bool:
        revived = sum(block in self.idle for block in reused)
        return fresh + revived <= len(self.blank) + len(self.idle)

    def take(self, reused: Sequence[int], fresh: int) -> list[int]:
        for block in reused:
            self.idle.pop(block, None)
        blocks = [*reused, *(self._vacate() for _ in range(fresh))]
        self.holders.update(blocks)
        return blocks

    def publish(self, block: int, content: bytes) -> None:
        """Offers a full block for reuse, unless an equal one already is."""
        if self._block_of.setdefault(content, block) == block:
            self._hash_of[block] = content

    def withdraw(self, held: Sequence[int]) -> None:
        """Takes back what `publish` offered."""
        for block in held:
            if block in self._hash_of:
                del self._block_of[self._hash_of.pop(block)]

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: it is evicted first, since it is of no use without those before it.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block] > 0:
                continue
            del self.holders[block]
            if block in self._hash_of:
                self.idle[block] = None
            else:
                self.blank.append(block)

    def _vacate(self) -> int:
        if self.blank:
            return self.blank.pop()
        block, _ = self.idle.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
