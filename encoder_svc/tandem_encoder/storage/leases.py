"""The handles of requests that are under way, and how to compute each one's rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tandem_core.v1.layout_pb2 import EmbeddingShape
from tandem_encoder.media.preprocessing import View
from tandem_encoder.planning.planner import PlannedItem
from tandem_encoder.storage.embedding_cache import Key
from tandem_encoder.storage.source_cache import CachedSource

_ROWS_PER_TILE = 256


@dataclass(frozen=True, slots=True, eq=False)
class Recipe:
    key: Key
    view: View
    shape: EmbeddingShape
    item: PlannedItem
    source: CachedSource

    @property
    def tiles(self) -> int:
        """Its weight in queues, where a whole picture must count for more than a small tile."""
        return -(-self.shape.rows // _ROWS_PER_TILE)


class Leases:
    def __init__(self) -> None:
        self._open: list[tuple[str, Mapping[Key, Recipe]]] = []

    def __len__(self) -> int:
        return len(self._open)

    @contextmanager
    def hold(self, request_id: str, recipes: Mapping[Key, Recipe]) -> Iterator[None]:
        lease = request_id, recipes
        self._open.append(lease)
        try:
            yield
        finally:
            self._open.remove(lease)

    def of(self, request_id: str) -> dict[Key, Recipe]:
        """A request's own recipes only, so that an error never names another caller's item."""
        return {
            key: recipe
            for holder, recipes in self._open
            if holder == request_id
            for key, recipe in recipes.items()
        }
