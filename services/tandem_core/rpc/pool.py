"""The replicas of one tier. A pool finds them through DNS, and probes each one's health."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Literal, Self

from tandem_core.errors import Draining, Full, HandshakeFailed, PeerLost, TandemError
from tandem_core.rpc.channels import open_channel
from tandem_core.rpc.discovery import Discovery
from tandem_core.rpc.status import translating_errors
from tandem_core.rpc.tls import Certificate, Trust
from tandem_core.runtime.deadlines import Deadline
from tandem_core.runtime.tasks import exit_if_failed
from tandem_core.v1 import decoder_pb2, encoder_pb2
from tandem_core.v1.decoder_pb2_grpc import DecoderStub
from tandem_core.v1.encoder_pb2_grpc import EncoderStub
from tandem_core.v1.replica_pb2 import CONDITION_DRAINING, CONDITION_STALLED
from tandem_core.v1.replica_pb2 import Replica as ReplicaInfo

Tier = Literal["encoder", "decoder"]

PROBE_EVERY_S = 1.0
LOOK_UP_EVERY_S = 2.0
_RETRY_PROBE_S = 0.1
# Routing avoids a replica whose probe takes this long, well before the replica counts as dead.
_SLOW_PROBE_S = 1.5
_FULL_FOR_S = 0.25  # How long a replica is assumed to stay full after it has refused a request.
_REMEMBERED_INSTANCES = 256
_NO_ANSWER = "does not answer"
_PROBLEMS: dict[int, str] = {CONDITION_DRAINING: "is stopping", CONDITION_STALLED: "has stalled"}

log = logging.getLogger(__name__)


class Replica:
    """The encoder or decoder at one address. After a restart, it is another process."""

    def __init__(
        self,
        tier: Tier,
        address: str,
        keepalive_s: float,
        trust: Trust | None,
        last_served: dict[str, float],
    ) -> None:
        self.address = address
        self.name = f"The {tier} at {address}"
        self._tier, self._keepalive_s = tier, keepalive_s
        self._dial(trust)
        self.state: Any = None  # Its latest answer to DescribeEncoder or DescribeDecoder.
        self.is_reachable = False
        self.is_listed = True  # Whether DNS still returns its address.
        self.problem = "has not answered yet"  # Empty while it can take new requests.
        self._last_served = last_served
        self.own_calls = 0
        self.others_calls = 0  # Calls from other gateways, as of the latest probe.
        # By tenant: the time of the last refusal, its message and its Retry-After.
        self._refusals: dict[bytes, tuple[float, str, float]] = {}
        self.has_been_probed = False
        self.probed_at = math.inf  # When the open probe began, if there is one.

    @property
    def info(self) -> ReplicaInfo:
        return self.state.replica if self.state else ReplicaInfo()

    @property
    def load(self) -> int:
        return self.own_calls + self.others_calls

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self.probed_at > _SLOW_PROBE_S

    async def redial(self, trust: Trust | None) -> None:
        """A channel cannot change its certificates, so renewed ones need a new channel."""
        if trust != self._trust:
            old = self.channel
            self._dial(trust)
            await old.close(grace=self._keepalive_s)

    def _dial(self, trust: Trust | None) -> None:
        self._trust = trust
        self.channel = open_channel(self.address, self._keepalive_s, trust)
        self.stub: Any = (EncoderStub if self._tier == "encoder" else DecoderStub)(self.channel)

    def note_failure(self, error: TandemError) -> None:
        problem = error.problem if isinstance(error, HandshakeFailed) else _NO_ANSWER
        # A replica that is silent at first may be starting. A TLS problem will not go away.
        if not self.state and problem not in (_NO_ANSWER, self.problem):
            log.warning("%s %s", self.name, problem)
        self.note(problem, is_reachable=False)

    def note(self, problem: str, *, is_reachable: bool = True) -> None:
        # A draining or stalled replica still has requests, so `absent_for_s` counts it as present.
        if (self.is_reachable or is_reachable) and (self.is_listed or problem):
            self._last_served[self.info.fingerprint] = time.monotonic()
        if self.state and problem != self.problem:
            level = logging.WARNING if problem else logging.INFO
            log.log(level, "%s %s", self.name, problem or "is serving")
        self.problem, self.is_reachable = problem, is_reachable

    def recent_refusal(self, tenant: bytes) -> Full | None:
        """The replica's last error, if it refused this tenant a moment ago for being full."""
        refused_at, message, retry_after_s = self._refusals.get(tenant, (-math.inf, "", 0))
        if time.monotonic() - refused_at > _FULL_FOR_S:
            return None
        return Full(message, retry_after_s=retry_after_s)

    def forget_refusals(self) -> None:
        self._refusals.clear()

    def set_open_requests(self, count: int) -> None:
        self.others_calls = max(0, count - self.own_calls)

    @contextmanager
    def counted(self) -> Iterator[None]:
        self.own_calls += 1
        try:
            yield
        finally:
            self.own_calls -= 1

    @contextmanager
    def calling(self, tenant: bytes = b"") -> Iterator[None]:
        """Like `translating_errors`. It also records a failure now, before the next probe."""
        try:
            with translating_errors(self.name):
                yield
        except PeerLost as error:
            self.note_failure(error)
            raise
        except Full as error:
            self._refusals[tenant] = time.monotonic(), str(error), error.retry_after_s
            raise
        except Draining:
            self.note(_PROBLEMS[CONDITION_DRAINING])
            raise


class Pool:
    def __init__(
        self, tier: Tier, targets: str, keepalive_s: float, certificate: Certificate | None = None
    ) -> None:
        """A replica that is silent for `keepalive_s` counts as dead."""
        self.tier = tier
        self.replicas: dict[str, Replica] = {}
        self.replaced: deque[str] = deque(maxlen=_REMEMBERED_INSTANCES)  # Instance ids.
        self._discovery = Discovery(targets, f"--{tier}")
        self._keepalive_s = keepalive_s
        self._certificate = certificate
        self._last_served: dict[str, float] = {}  # By fingerprint.
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        watching = asyncio.create_task(self._watch_dns())
        watching.add_done_callback(exit_if_failed)
        try:
            yield self
        finally:
            watching.cancel()
            await asyncio.gather(watching, return_exceptions=True)

    def serving(self) -> list[Replica]:
        """The replicas that can take new requests. One with several addresses is listed once."""
        usable = [each for each in self.replicas.values() if each.is_listed and not each.problem]
        return list({each.info.instance_id: each for each in usable}.values())

    def absent_for_s(self, fingerprint: str) -> float:
        """For how long the pool has had no replica of this model."""
        if any(replica.info.fingerprint == fingerprint for replica in self.serving()):
            return 0
        return time.monotonic() - self._last_served.get(fingerprint, -math.inf)

    def problems(self) -> str:
        """Says why the replicas cannot take a request, for an error message."""
        listed = [each for each in self.replicas.values() if each.is_listed]
        sentences = [f"{each.name} {each.problem or 'has another model'}." for each in listed[:8]]
        return " ".join(sentences) or f"No address was found for {self._discovery.targets}."

    def calls(self) -> dict[str, int]:
        return {address: replica.own_calls for address, replica in self.replicas.items()}

    async def wait_for_first_probes(self) -> None:
        """Waits briefly for running replicas to answer, so that no early request is refused."""
        deadline = Deadline.after(_SLOW_PROBE_S)
        while deadline.remaining_s and not (
            self.replicas and all(replica.has_been_probed for replica in self.replicas.values())
        ):
            await self.next_probe(deadline.remaining_s)

    async def next_probe(self, timeout_s: float) -> None:
        """Returns after the next probe, or the timeout."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout_s)

    async def _watch_dns(self) -> None:
        async with asyncio.TaskGroup() as probes:
            while True:
                listed = await self._discovery.addresses()
                for address in sorted(listed - self.replicas.keys()):
                    self.replicas[address] = Replica(
                        self.tier, address, self._keepalive_s, self._trust(), self._last_served
                    )
                    probes.create_task(self._keep_probing(self.replicas[address]))
                for address, replica in self.replicas.items():
                    replica.is_listed = address in listed
                await asyncio.sleep(LOOK_UP_EVERY_S)

    async def _keep_probing(self, replica: Replica) -> None:
        # A replica that has left DNS is kept while it answers, because it may still hold leases.
        while replica.is_listed or replica.is_reachable or replica.own_calls:
            await self._probe(replica)
            await asyncio.sleep(PROBE_EVERY_S if replica.is_reachable else _RETRY_PROBE_S)
        del self.replicas[replica.address]
        await replica.channel.close()

    async def _probe(self, replica: Replica) -> None:
        replica.probed_at = time.monotonic()
        try:
            with translating_errors(replica.name):
                state = await self._describe(replica)
        except TandemError as error:
            replica.note_failure(error)
            if not replica.own_calls:  # Closing the channel would cancel the open calls.
                await replica.redial(self._trust())
        else:
            if replica.state and replica.info.instance_id != state.replica.instance_id:
                self.replaced.append(replica.info.instance_id)
            replica.state = state
            replica.note(_PROBLEMS.get(state.condition, ""))
            replica.set_open_requests(state.open_requests)
        replica.probed_at, replica.has_been_probed = math.inf, True
        self._changed.set()
        self._changed = asyncio.Event()

    def _trust(self) -> Trust | None:
        return self._certificate.trust() if self._certificate else None

    async def _describe(self, replica: Replica) -> Any:
        stub, timeout = replica.stub, self._keepalive_s
        if self.tier == "encoder":
            return await stub.DescribeEncoder(encoder_pb2.DescribeEncoderRequest(), timeout=timeout)
        return await stub.DescribeDecoder(decoder_pb2.DescribeDecoderRequest(), timeout=timeout)
