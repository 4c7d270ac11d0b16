"""Admission control for the HTTP and gRPC APIs."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.health import Health

# The memory that a request needs beside its own bytes. This also limits the number of requests.
_OVERHEAD_BYTES = 256 << 10


class AdmissionController:
    def __init__(self, health: Health, in_flight: AdmissionLimit) -> None:
        self.health = health
        self.in_flight = in_flight

    @asynccontextmanager
    async def admit(self, size: int, *, is_admitted: bool = False) -> AsyncIterator[None]:
        """Raises Overloaded or Draining on entry, and Draining later if a drain times out."""
        async with self.health.call():
            with self.in_flight.holding(_OVERHEAD_BYTES + size, is_admitted=is_admitted):
                yield

    def admit_choices(self, n: int) -> AbstractContextManager[None]:
        """Counts the extra choices (n - 1) as requests, because decoders never refuse them."""
        return self.in_flight.holding((n - 1) * _OVERHEAD_BYTES) if n > 1 else nullcontext()
