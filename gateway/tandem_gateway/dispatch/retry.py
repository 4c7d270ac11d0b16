"""One request's way through the pools: where it goes next, and when it stops trying."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from tandem_core.errors import EmbeddingGone, Overloaded, TandemError, Unavailable
from tandem_core.rpc.pool import Pool, Replica
from tandem_core.runtime.deadlines import Deadline
from tandem_gateway.dispatch.replicas import Model, ReplicaPools
from tandem_gateway.telemetry.request_record import RequestRecord

_MOST_SETBACKS_IN_A_ROW = 8
_PAUSE_S = 0.05


@dataclass(frozen=True, slots=True)
class RequestContext:
    tiers: ReplicaPools
    model: Model
    deadline: Deadline
    record: RequestRecord


class RetryState:
    """Tries at one tier."""

    def __init__(self, journey: RequestContext, pool: Pool) -> None:
        self._journey = journey
        self._pool = pool
        self._avoided: set[Replica] = set()
        self._setbacks = 0

    async def candidates(self) -> Sequence[Replica]:
        journey = self._journey
        waiting = (
            nullcontext()
            if journey.tiers.has(self._pool, journey.model)
            else journey.record.span.child(f"wait for {self._pool.tier}")
        )
        with waiting:
            replicas = await journey.tiers.replicas(self._pool, journey.model, journey.deadline)
        return [replica for replica in replicas if replica not in self._avoided] or replicas

    def avoid(self, replica: Replica) -> None:
        """Unless there is no other."""
        self._avoided.add(replica)

    def note_progress(self) -> None:
        self._setbacks = 0
        self._avoided.clear()

    async def note_refusal(self, replica: Replica, error: Overloaded, *, is_admitted: bool) -> None:
        """Raises once all have refused. A request that is under way waits instead."""
        self.avoid(replica)
        if self._avoided.issuperset(await self.candidates()):
            if not is_admitted:
                raise error
            await self._note_setback(error)
            await asyncio.sleep(error.retry_after_s)
        self._journey.record.note_retry(self._pool.tier, error)

    async def note_failover(self, error: TandemError) -> None:
        """Raises after too many in a row."""
        await self._note_setback(error)
        tier = "encoder" if isinstance(error, EmbeddingGone) else self._pool.tier
        self._journey.record.note_failover(tier, error)

    async def _note_setback(self, error: TandemError) -> None:
        self._setbacks += 1
        if self._setbacks < _MOST_SETBACKS_IN_A_ROW:
            await asyncio.sleep(_PAUSE_S * (self._setbacks - 1))
        elif isinstance(error, Unavailable):
            # As it is, it would tell the client that this gateway was the one to go.
            raise Unavailable(f"After {self._setbacks} tries: {error}", retry_after_s=1)
        else:
            raise error
