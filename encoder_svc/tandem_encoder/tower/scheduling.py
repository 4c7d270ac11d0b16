"""Orders one tenant's requests for the tower. Small requests go first, and none starves."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

Priority = tuple[float, int]  # Virtual finish time, then order of arrival. The lowest goes first.


class FairShare:
    """Fair queueing: orders requests by when each would finish if all shared the tower equally.

    A photo goes ahead of long videos. Videos of equal size go in order of arrival, so that the
    first can generate its answer while the later ones are encoded.
    """

    def __init__(self) -> None:
        self.requests = 0
        self._arrivals = itertools.count()
        self._virtual_time = 0.0  # Tiles encoded so far, divided among the open requests.

    @contextmanager
    def add_request(self, tiles: int) -> Iterator[Priority]:
        self.requests += 1
        try:
            yield self._virtual_time + tiles, next(self._arrivals)
        finally:
            self.requests -= 1

    def record_encoded(self, tiles: int) -> None:
        self._virtual_time += tiles / max(self.requests, 1)
