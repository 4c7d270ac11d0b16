"""A lease keeps what is needed to compute a request's embeddings, while its Encode call is open."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.errors import EmbeddingGone
from tandem_core.runtime.fairness import NOBODY, Owner
from tandem_core.v1.layout_pb2 import EmbeddingShape, Layout
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.media.preprocessing import PixelSpec
from tandem_encoder.planning.planner import PlannedItem
from tandem_encoder.storage.embedding_cache import Key
from tandem_encoder.storage.source_cache import CachedSource

_ROWS_PER_TILE = 256


@dataclass(frozen=True, slots=True, eq=False)
class LeasedUnit:
    """A tile, frame or frame pair, with all that is needed to compute its embedding."""

    key: Key
    pixel_spec: PixelSpec
    shape: EmbeddingShape
    item: PlannedItem
    source: CachedSource
    chain: Chain | None = None

    @property
    def tiles(self) -> int:
        """The unit's cost in queues. A large image that is not tiled counts as several tiles."""
        return math.ceil(self.shape.rows / _ROWS_PER_TILE)


def units_by_key(
    namespace: bytes,
    items: Sequence[Sequence[PlannedItem]],
    layouts: Sequence[Layout],
    files: Sequence[CachedSource],
) -> dict[Key, LeasedUnit]:
    units = {}
    for pages, layout, file in zip(items, layouts, files, strict=True):
        planned = [(item, unit) for item in pages for unit in item.layout.units]
        for (item, unit), span in zip(planned, contract.spans_of(layout), strict=True):
            key = namespace, span.handle
            units[key] = LeasedUnit(key, unit.pixel_spec, span.shape, item, file, unit.chain)
    return units


class Leases:
    def __init__(self) -> None:
        self._open: list[tuple[Owner, Mapping[Key, LeasedUnit]]] = []

    def __len__(self) -> int:
        return len(self._open)

    @contextmanager
    def hold(self, owner: Owner, units: Mapping[Key, LeasedUnit]) -> Iterator[None]:
        lease = owner, units
        self._open.append(lease)
        try:
            yield
        finally:
            self._open.remove(lease)

    def owner_of(self, request_id: str) -> Owner:
        return next((owner for owner, _ in self._open if owner.request_id == request_id), NOBODY)

    def look_up(self, request_id: str, keys: Sequence[Key]) -> list[LeasedUnit]:
        """Searches only this request's leases, so that no error names another caller's item."""
        leased: dict[Key, LeasedUnit] = {}
        for holder, units in self._open:
            if holder.request_id == request_id:
                leased.update(units)
        if gone := [key[1] for key in keys if key not in leased]:
            raise EmbeddingGone(
                f"{len(gone)} of the handles are neither stored nor leased, such as "
                f"{gone[0].hex()}."
            )
        return [leased[key] for key in keys]
