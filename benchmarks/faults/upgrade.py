"""Replaces another release's tiers with this checkout's, one at a time and under load, and back.

    python -m benchmarks.faults.upgrade OLD_PYTHON

OLD_PYTHON is the interpreter of an environment that has the other release. Two gateways, two
encoders and two decoders serve a tiny random model. The upgrade takes one replica of each tier
first, so that every mix of the two releases serves requests. The rollback goes tier by tier.
Each answer must equal the old release's on an idle pool. Exits with 1 if any request fails.
"""

import argparse
import asyncio
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import httpx

import tandem
from benchmarks.faults.cases import Case, cases, over_grpc, over_http
from benchmarks.faults.pool import (
    Pool,
    Replica,
    first_traceback,
    replicas_in,
    running,
    tiny_model_in,
)

HANG_S = 180
SALTS = 40


class Load:
    """Acts as a load balancer too: a gateway gets no new request while it is replaced."""

    def __init__(self, pool: Pool, chosen: list[Case]) -> None:
        self.outcomes: Counter[str] = Counter()
        self.gateways = pool.of("gateway")
        self._chosen = chosen
        self._expected: list[object] = []
        self._numbers = count()

    async def ask_alone(self) -> None:
        async with tandem.AsyncClient(self.gateways[0].address) as client:
            self._expected = [await over_grpc(case, "alone", client) for case in self._chosen]
        for case, answer in zip(self._chosen, self._expected, strict=True):
            assert isinstance(answer, str) == (case.kind == "bad file"), answer

    async def client(self, is_done: asyncio.Event) -> None:
        while not is_done.is_set():
            rng = random.Random(next(self._numbers))
            which, salt = rng.randrange(len(self._chosen)), str(rng.randrange(SALTS))
            asking = self._ask(
                self._chosen[which], salt, rng.choice(self.gateways), rng.random() < 0.5
            )
            try:
                answer = await asyncio.wait_for(asking, HANG_S)
            except (TimeoutError, httpx.TransportError) as error:
                answer = repr(error)
            if answer == self._expected[which]:
                self.outcomes["right"] += 1
            else:
                kind = self._chosen[which].kind
                self.outcomes[
                    f"FAILED: {answer}" if isinstance(answer, str) else f"WRONG: {kind}"
                ] += 1

    async def _ask(self, case: Case, salt: str, gateway: Replica, is_http: bool) -> object:
        if not is_http:
            async with tandem.AsyncClient(gateway.address) as client:
                return await over_grpc(case, salt, client)
        async with httpx.AsyncClient(
            base_url=gateway.url, timeout=None, trust_env=False, verify=False
        ) as http:
            return await over_http(case, salt, http)


async def replace(replica: Replica, python: str, pool: Pool, load: Load, requests: int) -> None:
    """Returns when the new replica is in use, and so many more requests have ended."""

    async def after(more: int) -> None:
        goal = load.outcomes.total() + more
        while load.outcomes.total() < goal:
            await asyncio.sleep(0.05)

    load.gateways = [gateway for gateway in pool.of("gateway") if gateway is not replica]
    if replica.tier == "gateway":
        await asyncio.sleep(1)  # Like the chart's preStop hook: requests on their way arrive first.
    await asyncio.to_thread(replica.stop, signal.SIGTERM)
    replica.python = [python]
    replica.start()
    await asyncio.to_thread(pool.wait_until_whole)
    load.gateways = pool.of("gateway")
    await after(requests)


async def roll(pool: Pool, steps: Sequence[tuple[Replica, str]], args: argparse.Namespace) -> bool:
    load, is_done = Load(pool, cases(args.cases)), asyncio.Event()
    await load.ask_alone()
    async with asyncio.TaskGroup() as clients:
        for _ in range(args.clients):
            clients.create_task(load.client(is_done))
        for replica, python in steps:
            before = load.outcomes.copy()
            await replace(replica, python, pool, load, args.requests)
            release = "new" if python == sys.executable else "old"
            print(f"{replica.name} is {release}:", dict(load.outcomes - before), flush=True)
        is_done.set()
    print("In all:", dict(load.outcomes))
    return set(load.outcomes) == {"right"}


def source_of(python: str, folder: Path) -> bytes:
    return subprocess.check_output(
        [python, "-c", "import tandem; print(tandem.__file__)"], cwd=folder
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old_python", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--cases", type=int, default=60, help="how many distinct requests")
    parser.add_argument("--requests", type=int, default=200, help="after each replacement")
    args = parser.parse_args()
    old = str(args.old_python.absolute())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if source_of(old, folder) == source_of(sys.executable, folder):
            parser.error("OLD_PYTHON imports this checkout, and not another release")
        replicas = replicas_in(folder, gateways=2)
        for replica in replicas:
            replica.python = [old]
        steps = [(replica, sys.executable) for replica in (*replicas[::2], *replicas[1::2])]
        steps += [(replica, old) for replica in replicas]
        with running(tiny_model_in(folder), replicas) as pool:
            is_right = asyncio.run(roll(pool, steps, args))
            held = pool.held_when_idle()
        print(f"{held} requests, leases, blocks or bytes are still held.")
        print(traceback := first_traceback(replicas))
    return 0 if is_right and not held and not traceback else 1


if __name__ == "__main__":
    sys.exit(main())
