"""Pools of real tiers on loopback, with faults on cue."""

import itertools
import time
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread

import grpc
import httpx

import tandem
from tests.support.tiers import cues
from tests.support.tiers.cluster import PATIENCE_S, Server, eventually
from tests.support.tiers.faults import Faults
from tests.support.tiers.forking import WithEnvironment
from tests.support.tiers.ports import free_ports

# Each call takes a turn of a tier's event loop, in which it also reads one of these.
_MOST_UNREAD_MESSAGES = 40


class Fleet:
    def __init__(
        self, tiers, model, folder, size, has_manual_idle_timers=False, environment=None, **flags
    ):
        """`flags` has a dictionary for `every` tier, or for any of the three."""
        self.faults = Faults(folder, has_manual_idle_timers)
        prepare = WithEnvironment(environment or {}, self.faults)

        def start(name, **wiring):
            own = flags.get("every", {}) | wiring | flags.get(name, {})
            return tiers.start(name, model, prepare=prepare, **own)

        self.encoders = [start("encoder", media_workers=1) for _ in range(size)]
        wiring = {"encoder": addresses_of(self.encoders)}
        self.decoders = [start("decoder", **wiring) for _ in range(size)]
        wiring["decoder"] = addresses_of(self.decoders)
        self.gateways = [start("gateway", port=port, **wiring) for port in free_ports(size)]
        self.servers = [Server(model, g, self.encoders[0], self.decoders[0]) for g in self.gateways]
        self.all = [*self.gateways, *self.encoders, *self.decoders]
        self.heal()

    def client(self, kind=tandem.Client):
        return kind(addresses_of(self.gateways))

    def heal(self):
        """Restarts dead replicas, and waits until every gateway uses every replica."""
        self.faults.release()
        for tier in self.all:
            if tier.process.poll() is not None:
                tier.stop()
                tier.start()
        for tier in self.all:
            tier.wait_until_listening()
        # A tier that has not yet noticed a restart would count the old process as serving.
        uses = [(g, replica) for g in self.gateways for replica in (*self.encoders, *self.decoders)]
        for pair in (*uses, *itertools.product(self.decoders, self.encoders)):
            eventually(partial(cues.uses, *pair))
        eventually(self._is_whole)

    @contextmanager
    def supervised(self):
        """Restarts replicas that die during the block. Yields a list of them."""
        restarted, stopped = [], Event()

        def supervise():
            while not stopped.is_set():
                for pid in self.faults.crashing():
                    self._let_others_catch_up(crashing := self.by_pid(pid))
                    kill(crashing)
                for tier in self.all:
                    if tier.process.poll() is not None:
                        restarted.append(tier)
                        tier.stop()
                        tier.start()
                time.sleep(0.05)

        (thread := Thread(target=supervise)).start()
        try:
            yield restarted
        finally:
            stopped.set()
            thread.join()

    def busy(self, name, client):
        """The replica of that tier that has the one open request, if any has it."""
        if name == "gateway":
            return next(g for g in self.gateways if g.address == client._target.current)
        return max(getattr(self, f"{name}s"), key=lambda tier: tier.state().open_requests)

    def by_pid(self, pid):
        return next(tier for tier in self.all if tier.process.pid == pid)

    def holds_nothing(self):
        alive = (t for t in (*self.encoders, *self.decoders) if t.process.poll() is None)
        return all(tier.holds_nothing() for tier in alive)

    def total(self, counter):
        pool = self.encoders if counter == "encoded_units" else self.decoders
        return [getattr(tier.state(), counter) for tier in pool]

    def stop(self):
        for tier in self.all:
            tier.process.stdin.close()

    def _let_others_catch_up(self, frozen):
        """A peer that is stalled when a connection breaks loses the messages it has not read."""
        for tier in (*self.gateways, *self.decoders):
            check = tier.channel.unary_unary("/grpc.health.v1.Health/Check")
            with suppress(grpc.RpcError):
                for _ in range(0 if tier is frozen else _MOST_UNREAD_MESSAGES):
                    check(b"", timeout=PATIENCE_S)

    def _is_whole(self):
        try:
            answers = [server.http.get("/ready").json() for server in self.servers]
        except httpx.TransportError:
            return False
        whole = len(self.encoders), len(self.decoders)
        return all((ready.get("encoders"), ready.get("decoders")) == whole for ready in answers)


def addresses_of(tiers):
    return ",".join(tier.address for tier in tiers)


def kill(tier):
    tier.process.kill()
    tier.process.wait()
