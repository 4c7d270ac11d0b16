"""Which replicas a request may try next, how long it waits first, and when it gives up."""

import asyncio
from collections.abc import Sequence

from tandem_core.errors import EmbeddingGone, Overloaded, TandemError, Unavailable
from tandem_core.rpc.pool import Pool, Replica
from tandem_gateway.dispatch.context import RequestContext

_MAX_FAILURES_IN_A_ROW = 8
_BACKOFF_STEP_S = 0.05


class RetryState:
    """One request's attempts in one pool."""

    def __init__(self, context: RequestContext, pool: Pool) -> None:
        self._context = context
        self._pool = pool
        self._avoided: set[Replica] = set()
        self._failures = 0

    async def candidates(self) -> Sequence[Replica]:
        """Returns at least one replica. Waits if the pool has none."""
        context, pool = self._context, self._pool
        replicas = context.pools.serving(pool, context.model)
        if not replicas:
            with context.record.span.child(f"wait for {pool.tier}"):
                replicas = await context.pools.wait_for(pool, context.model, context.deadline)
        responsive = [replica for replica in replicas if not replica.is_slow] or replicas
        return [replica for replica in responsive if replica not in self._avoided] or responsive

    def avoid(self, replica: Replica) -> None:
        """Skips this replica on retries, unless there is no other."""
        self._avoided.add(replica)

    def note_progress(self) -> None:
        self._failures = 0
        self._avoided.clear()

    async def note_refusal(self, replica: Replica, error: Overloaded, *, is_admitted: bool) -> None:
        """If every replica has refused, a new request fails and an admitted request waits."""
        self.avoid(replica)
        if self._avoided.issuperset(await self.candidates()):
            if not is_admitted:
                raise error
            await self._back_off(error)
            await asyncio.sleep(error.retry_after_s)
        self._context.record.note_retry(self._pool.tier, error)

    async def note_incapable(self, replica: Replica, error: TandemError) -> None:
        """The replica's release lacks what the request needs. Raises if every replica's does."""
        self.avoid(replica)
        if self._avoided.issuperset(await self.candidates()):
            raise error
        self._context.record.note_retry(self._pool.tier, error)

    async def note_failover(self, error: TandemError) -> None:
        await self._back_off(error)
        tier = "encoder" if isinstance(error, EmbeddingGone) else self._pool.tier
        self._context.record.note_failover(tier, error)

    async def _back_off(self, error: TandemError) -> None:
        """Raises after too many failures in a row."""
        self._failures += 1
        if self._failures < _MAX_FAILURES_IN_A_ROW:
            await asyncio.sleep(_BACKOFF_STEP_S * (self._failures - 1))
        elif isinstance(error, Unavailable):
            # A subclass such as Draining would tell the client that this gateway is stopping.
            raise Unavailable(f"After {self._failures} tries: {error}", retry_after_s=1)
        else:
            raise error
