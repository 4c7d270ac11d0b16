"""The gateway's two pools: which model it serves from them, and waiting for a replica of it."""

import logging
from collections import Counter
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.errors import ModelMismatch, TandemError, Unavailable
from tandem_core.rpc.pool import Pool, Replica
from tandem_core.runtime.deadlines import Deadline
from tandem_core.v1.gateway_pb2 import DescribeModelResponse

# Before the caller's deadline, so that it learns why and not only that time ran out.
_TIME_TO_EXPLAIN_S = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Model:
    """What a request is tied to from its start, whichever replicas it then meets."""

    fingerprint: str
    max_model_len: int


class ReplicaPools:
    def __init__(self, encoders: Pool, decoders: Pool, metadata_digest: str, wait_s: float) -> None:
        self.encoders = encoders
        self.decoders = decoders
        self._metadata_digest = metadata_digest
        self._wait_s = wait_s
        self._fingerprint = ""

    def describe(self) -> DescribeModelResponse:
        """Raises unless every tier can serve now."""
        fingerprint, counts = self._choose_fingerprint(), {}
        for pool in (self.decoders, self.encoders):
            counts[pool] = len(self._replicas(pool, Model(fingerprint, 0)))
            if not counts[pool]:
                raise self._why_none(pool, fingerprint)
        return DescribeModelResponse(
            max_model_len=self._model_of(fingerprint).max_model_len,
            fingerprint=fingerprint,
            encoders=counts[self.encoders],
            decoders=counts[self.decoders],
        )

    def counts(self) -> dict[str, int]:
        model = Model(self._choose_fingerprint(), 0)
        return {p.tier: len(self._replicas(p, model)) for p in (self.encoders, self.decoders)}

    def check_room(self) -> None:
        """Spares all tiers the work of a refusal, which in a flood would slow the rest."""
        decoders = self._replicas(self.decoders, Model(self._fingerprint, 0))
        refusals = [refusal for each in decoders if (refusal := each.recent_refusal())]
        if refusals and len(refusals) == len(decoders):
            raise refusals[0]

    async def model(self, deadline: Deadline) -> Model:
        """For a new request, which needs only a decoder so far."""
        while not self._replicas(
            self.decoders, Model(fingerprint := self._choose_fingerprint(), 0)
        ):
            await self._wait(self.decoders, fingerprint, deadline)
        return self._model_of(fingerprint)

    def has(self, pool: Pool, model: Model) -> bool:
        return bool(self._replicas(pool, model))

    async def replicas(self, pool: Pool, model: Model, deadline: Deadline) -> list[Replica]:
        """At least one. If the last has only just gone, this waits for its successor."""
        while not (replicas := self._replicas(pool, model)):
            await self._wait(pool, model.fingerprint, deadline)
        return [replica for replica in replicas if not replica.is_slow] or replicas

    def _replicas(self, pool: Pool, model: Model) -> list[Replica]:
        return [
            replica
            for replica in self._compatible(pool)
            if replica.info.fingerprint == model.fingerprint
            and (pool is self.encoders or replica.state.max_model_len >= model.max_model_len)
        ]

    def _compatible(self, pool: Pool) -> list[Replica]:
        return [m for m in pool.serving() if m.info.metadata_digest == self._metadata_digest]

    def _model_of(self, fingerprint: str) -> Model:
        decoders = self._replicas(self.decoders, Model(fingerprint, 0))
        return Model(fingerprint, min(replica.state.max_model_len for replica in decoders))

    def _choose_fingerprint(self) -> str:
        """The gateway has no weights, so it goes by its pools, and keeps to what it chose."""
        encoders_missed, decoders_missed = (
            pool.absent_for_s(self._fingerprint) >= self._wait_s
            for pool in (self.encoders, self.decoders)
        )
        if not (encoders_missed or decoders_missed):
            return self._fingerprint
        encoders, decoders = (
            Counter(replica.info.fingerprint for replica in self._compatible(pool))
            for pool in (self.encoders, self.decoders)
        )
        if pairs := sorted(encoders.keys() & decoders.keys()):
            chosen = max(pairs, key=(encoders + decoders).__getitem__)
            if self._fingerprint:
                log.warning("Now serving the model %s, as %s has gone", chosen, self._fingerprint)
            self._fingerprint = chosen
        elif decoders and decoders_missed:
            return max(sorted(decoders), key=decoders.__getitem__)  # Enough for text.
        return self._fingerprint

    async def _wait(self, pool: Pool, fingerprint: str, deadline: Deadline) -> None:
        absent_s = pool.absent_for_s(fingerprint)
        patience_s = min(self._wait_s - absent_s, deadline.remaining_s - _TIME_TO_EXPLAIN_S)
        if not absent_s:
            raise Unavailable(
                "The decoders that are left have a shorter context than this request began with.",
                retry_after_s=1,
            )
        if patience_s <= 0:
            raise self._why_none(pool, fingerprint)
        await pool.next_probe(patience_s)

    def _why_none(self, pool: Pool, fingerprint: str) -> TandemError:
        if pool.absent_for_s(fingerprint) >= self._wait_s:
            for info in (replica.info for replica in pool.serving()):
                if info.metadata_digest != self._metadata_digest:
                    return ModelMismatch(
                        f"The gateway's configs and tokenizer have digest {self._metadata_digest}, "
                        f"but the {pool.tier}'s have {info.metadata_digest}. Start both with "
                        "the same model."
                    )
                if pool is self.encoders:
                    return contract.other_fingerprints(info.fingerprint, fingerprint)
        return Unavailable(f"No {pool.tier} can serve. {pool.problems()}", retry_after_s=1)
