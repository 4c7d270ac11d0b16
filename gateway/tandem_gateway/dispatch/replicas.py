"""The pools of encoders and decoders: which model they serve, and waiting for a replica."""

import logging
from collections import Counter
from dataclasses import dataclass

from tandem_core import contract
from tandem_core.errors import ModelMismatch, TandemError, Unavailable
from tandem_core.rpc.pool import Pool, Replica
from tandem_core.runtime.deadlines import Deadline
from tandem_core.v1.gateway_pb2 import DescribeModelResponse
from tandem_gateway.dispatch.token_streams import TokenStreams

# A wait ends this long before the client's deadline, so the client gets the cause, not a timeout.
_DEADLINE_MARGIN_S = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """Fixed when a request starts. Every replica that the request uses must match it."""

    fingerprint: str
    max_model_len: int = 0  # 0 matches every decoder.


class ReplicaPools:
    def __init__(self, encoders: Pool, decoders: Pool, metadata_digest: str, wait_s: float) -> None:
        self.encoders = encoders
        self.decoders = decoders
        self.token_streams = TokenStreams()
        self._metadata_digest = metadata_digest
        self._wait_s = wait_s
        self._fingerprint = ""

    def describe(self, model_name: str) -> DescribeModelResponse:
        """Raises unless an encoder and a decoder can serve."""
        model = ServedModel(self._choose_fingerprint())
        if not (decoders := self.serving(self.decoders, model)):
            raise self._no_replica_error(self.decoders, model.fingerprint)
        if not (encoders := self.serving(self.encoders, model)):
            raise self._no_replica_error(self.encoders, model.fingerprint)
        return DescribeModelResponse(
            name=model_name,
            max_model_len=_shortest_context(decoders),
            fingerprint=model.fingerprint,
            encoders=len(encoders),
            decoders=len(decoders),
        )

    def counts(self) -> dict[str, int]:
        model, pools = ServedModel(self._choose_fingerprint()), (self.encoders, self.decoders)
        return {pool.tier: len(self.serving(pool, model)) for pool in pools}

    def refuse_if_decoders_are_full(self, tenant: bytes) -> None:
        """Refuses early if every decoder was just full for this tenant, so no work is wasted."""
        decoders = self.serving(self.decoders, ServedModel(self._fingerprint))
        refusals = [refusal for each in decoders if (refusal := each.recent_refusal(tenant))]
        if refusals and len(refusals) == len(decoders):
            raise refusals[0]

    async def wait_for_model(self, deadline: Deadline) -> ServedModel:
        """The model for a new request. Waits only for a decoder, as text needs no encoder."""
        while True:
            fingerprint = self._choose_fingerprint()
            if decoders := self.serving(self.decoders, ServedModel(fingerprint)):
                return ServedModel(fingerprint, _shortest_context(decoders))
            await self._wait_for_probe(self.decoders, fingerprint, deadline)

    async def wait_for(self, pool: Pool, model: ServedModel, deadline: Deadline) -> list[Replica]:
        """Raises if the pool has had no replica of this model for --replica-wait."""
        while not (replicas := self.serving(pool, model)):
            await self._wait_for_probe(pool, model.fingerprint, deadline)
        return replicas

    def serving(self, pool: Pool, model: ServedModel) -> list[Replica]:
        return [
            replica
            for replica in self._compatible(pool)
            if replica.info.fingerprint == model.fingerprint
            and (pool is self.encoders or replica.state.max_model_len >= model.max_model_len)
        ]

    def _compatible(self, pool: Pool) -> list[Replica]:
        """The replicas that have the same configs and tokenizer as this gateway."""
        digest = self._metadata_digest
        return [replica for replica in pool.serving() if replica.info.metadata_digest == digest]

    def _choose_fingerprint(self) -> str:
        """The gateway has no weights, so it takes the most common fingerprint in its pools.

        It chooses again only when a pool has had no such replica for --replica-wait.
        """
        lost_encoders = self.encoders.absent_for_s(self._fingerprint) >= self._wait_s
        lost_decoders = self.decoders.absent_for_s(self._fingerprint) >= self._wait_s
        if not (lost_encoders or lost_decoders):
            return self._fingerprint
        encoders = Counter(each.info.fingerprint for each in self._compatible(self.encoders))
        decoders = Counter(each.info.fingerprint for each in self._compatible(self.decoders))
        if in_both := sorted(encoders.keys() & decoders.keys()):
            chosen = max(in_both, key=lambda each: encoders[each] + decoders[each])
            if self._fingerprint:
                log.warning("Now serving the model %s, as %s has gone", chosen, self._fingerprint)
            self._fingerprint = chosen
        elif decoders and lost_decoders:  # Decoders alone can still answer text.
            return max(sorted(decoders), key=lambda each: decoders[each])
        return self._fingerprint

    async def _wait_for_probe(self, pool: Pool, fingerprint: str, deadline: Deadline) -> None:
        absent_s = pool.absent_for_s(fingerprint)
        if not absent_s:
            raise Unavailable(
                "The decoders that are left have a shorter context than this request began with.",
                retry_after_s=1,
            )
        timeout_s = min(self._wait_s - absent_s, deadline.remaining_s - _DEADLINE_MARGIN_S)
        if timeout_s <= 0:
            raise self._no_replica_error(pool, fingerprint)
        await pool.next_probe(timeout_s)

    def _no_replica_error(self, pool: Pool, fingerprint: str) -> TandemError:
        if pool.absent_for_s(fingerprint) >= self._wait_s:
            for info in (replica.info for replica in pool.serving()):
                if info.metadata_digest != self._metadata_digest:
                    return ModelMismatch(
                        f"The gateway's configs and tokenizer have digest {self._metadata_digest}, "
                        f"but the {pool.tier}'s have {info.metadata_digest}. Start both with "
                        "the same model, --revision, --adapter and --chat-template."
                    )
                if pool is self.encoders:
                    return contract.other_fingerprints(info.fingerprint, fingerprint)
        return Unavailable(f"No {pool.tier} can serve. {pool.problems()}", retry_after_s=1)


def _shortest_context(decoders: list[Replica]) -> int:
    return int(min(decoder.state.max_model_len for decoder in decoders))
