"""What both fronts let in."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.health import Health

# What any request costs in memory, beside its own bytes. It also bounds the number of requests.
_BASE_BYTES = 256 << 10


class AdmissionController:
    def __init__(self, health: Health, max_bytes: int) -> None:
        self.health = health
        self.in_flight = AdmissionLimit(
            max_bytes, "bytes of requests in flight", "--max-inflight-mb"
        )

    @asynccontextmanager
    async def admitting(self, size: int, *, is_admitted: bool = False) -> AsyncIterator[None]:
        """Raises Overloaded or Draining at once, and Draining later if a drain runs out of time."""
        async with self.health.call():
            with self.in_flight.holding(_BASE_BYTES + size, is_admitted=is_admitted):
                yield

    def admitting_choices(self, count: int) -> AbstractContextManager[None]:
        """Each answer past the first is a request to the decoders, which cannot refuse it."""
        return self.in_flight.holding((count - 1) * _BASE_BYTES) if count > 1 else nullcontext()
