"""An LRU cache of embeddings. No entry is pinned, because an embedding can be computed again."""

from collections import OrderedDict
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.v1.layout_pb2 import EmbeddingShape

Key = tuple[bytes, bytes]  # Namespace, handle.


@dataclass(frozen=True, slots=True)
class Embedding:
    shape: EmbeddingShape
    # The rows, as serialized `data` messages. So the event loop sends them without a copy.
    messages: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return contract.bytes_of(self.shape)


class EmbeddingCache:
    def __init__(self, capacity: int) -> None:
        self.used = 0
        self._capacity = capacity
        self._entries: OrderedDict[Key, Embedding] = OrderedDict()  # Least recently used first.

    def get(self, key: Key) -> Embedding | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Key, embedding: Embedding) -> None:
        if key in self._entries or embedding.size > self._capacity:
            return
        self._entries[key] = embedding
        self.used += embedding.size
        while self.used > self._capacity:
            _, oldest = self._entries.popitem(last=False)
            self.used -= oldest.size
