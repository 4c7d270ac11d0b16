"""Sends mixed requests to small caches, while replicas are killed and frozen (Linux only).

    python -m benchmarks.faults.soak [--requests N] [--clients N] [--fault-every SECONDS]

Two encoders and two decoders serve a tiny random model. Every answer is compared with the answer
that the same request got on an idle server. The first encoder and decoder get no faults, so a leak
in them grows for the whole run. Exits with 1 on a wrong answer, a hang or a leak.
"""

import argparse
import asyncio
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

import tandem
from benchmarks.common.served import Served, serving
from benchmarks.faults.cases import Case, cases, over_grpc, over_http
from benchmarks.faults.growth import Growth

SMALL = (
    "--max-model-len=512",
    "--kv-cache-gb=0.001",
    "--max-num-batched-tokens=64",
    "--embedding-cache-gb=0.0005",
    "--embedding-budget-gb=0.0005",
    "--spool-gb=0.004",
)
HANG_S = 180
SALTS = 40


class Soak:
    def __init__(self, served: Served, arguments: argparse.Namespace) -> None:
        self.served = served
        self.arguments = arguments
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.seconds: list[float] = []
        self.protected = {
            tier: served.replicas(tier)[0] for tier in ("gateway", "encoder", "decoder")
        }
        watched = [(tier, process, None) for tier, process in self.protected.items()]
        self.growth = Growth(lambda: watched, every_s=1)
        self._grpc = tandem.AsyncClient(served.address)
        self._numbers = iter(range(arguments.requests))

    async def run(self) -> None:
        chosen = cases(self.arguments.cases)
        expected = [await over_grpc(case, "alone", self._grpc) for case in chosen]
        for case, answer in zip(chosen, expected, strict=True):
            assert (answer == "invalid_media") == (case.kind == "bad file"), answer
        faults = asyncio.create_task(self._inject_faults())
        with self.growth.sampling():
            await asyncio.gather(
                *(self._client(chosen, expected) for _ in range(self.arguments.clients))
            )
        faults.cancel()
        with suppress(asyncio.CancelledError):
            await faults
        await self._grpc.close()

    async def _client(self, chosen: list[Case], expected: list[object]) -> None:
        async with httpx.AsyncClient(
            base_url=self.served.url, timeout=None, trust_env=False, verify=False
        ) as http:
            for number in self._numbers:
                rng, started_at = random.Random(number), time.monotonic()
                which, salt = rng.randrange(len(chosen)), str(rng.randrange(SALTS))
                cancel_after_s, will_cancel = rng.random() ** 2 * 2, rng.random() < 0.15
                timeout_s = cancel_after_s if will_cancel else HANG_S
                asking = self._ask(chosen[which], salt, http if number % 2 else None)
                try:
                    answer = await asyncio.wait_for(asking, timeout_s)
                except TimeoutError:
                    self.outcomes["cancelled" if will_cancel else "HUNG"] += 1
                    continue
                except httpx.TransportError as error:
                    answer = repr(error)
                self.seconds.append(time.monotonic() - started_at)
                if answer == expected[which]:
                    self.outcomes[f"right: {chosen[which].kind}"] += 1
                else:
                    self.outcomes[f"LOST: {answer}" if isinstance(answer, str) else "WRONG"] += 1

    async def _ask(self, case: Case, salt: str, http: httpx.AsyncClient | None) -> object:
        """Returns the answer's tokens or an error code. Only "overloaded" is retried."""
        while True:
            asking = over_http(case, salt, http) if http else over_grpc(case, salt, self._grpc)
            if (answer := await asking) != "overloaded":
                return answer
            self.faults["refusals for overload"] += 1
            await asyncio.sleep(1)

    async def _inject_faults(self) -> None:
        """Cycles through three faults: a kill, a freeze and then a kill, and a freeze that ends."""
        faults = itertools.cycle(
            itertools.product(("kill", "freeze", "thaw"), ("decoder", "encoder"))
        )
        every_s, next_at = self.arguments.fault_every, time.monotonic()
        for fault, tier in faults:
            next_at += every_s
            await asyncio.sleep(next_at - time.monotonic())
            while not (victim := await asyncio.to_thread(self._next_victim, tier)):
                await asyncio.sleep(0.2)
            self.faults[f"{tier}s {'killed' if fault == 'kill' else 'frozen'}"] += 1
            try:
                if fault != "kill":
                    victim.suspend()
                    await asyncio.sleep(self.arguments.replica_timeout + 2)
            finally:
                victim.send_signal(signal.SIGCONT if fault == "thaw" else signal.SIGKILL)

    def _next_victim(self, tier: str) -> psutil.Process | None:
        """None until all replicas are ready. The gateway may still count one that just died."""
        others = [each for each in self.served.replicas(tier) if each != self.protected[tier]]
        return others[0] if others and self.served.counts() == (2, 2) else None


def held_when_idle(served: Served) -> int:
    """Waits up to a minute for all replicas to be ready and idle. Returns what they still hold."""
    give_up_at = time.monotonic() + 60
    while (served.counts() != (2, 2) or served.held()) and time.monotonic() < give_up_at:
        time.sleep(0.2)
    return served.held()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--cases", type=int, default=200, help="how many distinct requests")
    parser.add_argument("--fault-every", type=float, default=30)
    parser.add_argument("--replica-timeout", type=float, default=6)
    parser.add_argument("--model", type=Path, help="a tiny model that is already written")
    parser.add_argument(
        "--ignore-levels", action="store_true", help="for a run too short to warm up"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        if not arguments.model:
            from tests.support.models import tiny_model

            arguments.model = tiny_model.write(Path(folder))
        flags = ["--encoders=2", "--decoders=2", "--threads=1", "--media-workers=1", *SMALL]
        flags.append(f"--replica-timeout={arguments.replica_timeout}")
        with serving(arguments.model, *flags, log=log) as served:
            while served.counts() != (2, 2):
                time.sleep(0.2)
            soak, started_at = Soak(served, arguments), time.monotonic()
            asyncio.run(soak.run())
            seconds, held = time.monotonic() - started_at, held_when_idle(served)
        logged = Path(log.name).read_text()

    print(f"{soak.outcomes.total()} requests from {arguments.clients} clients in {seconds:.0f} s")
    for name, count in sorted((soak.outcomes + soak.faults).items()):
        print(f"{count:8} {name}")
    print(f"{logged.count('goes on after'):8} failovers and retries")
    print(f"{held:8} requests, leases, blocks or bytes still held")
    print(f"Median {statistics.median(soak.seconds):.2f} s, longest {max(soak.seconds):.1f} s")
    is_stable = arguments.ignore_levels or soak.growth.report()
    if "Traceback" in logged:
        print(logged[logged.index("Traceback") :][:5000])
    is_right = all(name.startswith(("right", "cancelled")) for name in soak.outcomes)
    was_tested = "goes on after" in logged
    sys.exit(not (is_right and was_tested and is_stable and not held and "Traceback" not in logged))


if __name__ == "__main__":
    main()
