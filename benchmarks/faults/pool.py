"""Tiers that are started by their own commands, as on separate machines."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.common.served import held_by, ready_counts
from tandem.launcher.ports import reserved_ports

PATIENCE_S = 300
# The caches fill early, so that memory which still grows is a leak.
FLAGS = {
    "gateway": [],
    "encoder": [
        *("--threads=1", "--media-workers=1", "--media-timeout=20"),
        *("--embedding-cache-gb=0.002", "--spool-gb=0.01"),
    ],
    "decoder": ["--threads=1", "--max-model-len=512", "--kv-cache-gb=0.004"],
}


@dataclass
class Service:
    """A command that can be started again. It has its own log and its own temporary folder."""

    folder: Path
    arguments: list[str] = field(default_factory=list)
    python: Sequence[str] = (sys.executable,)
    process: psutil.Popen = field(init=False)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def scratch(self) -> Path:
        return self.folder / "tmp"

    def start(self) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            self.process = psutil.Popen(
                [*self.python, "-m", "tandem", *self.arguments],
                # Python would import the tandem of the current folder, whatever is installed.
                cwd=self.folder,
                env=os.environ | {"TMPDIR": str(self.scratch)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def stop(self, number: signal.Signals = signal.SIGINT) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)
            self.process.resume()
        self.process.wait(PATIENCE_S)


@dataclass
class Replica(Service):
    host: str = "127.0.0.1"
    port: int = 0
    http_port: int = 0

    @property
    def tier(self) -> str:
        return self.name.partition("-")[0]

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.http_port}"


class Pool:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = {replica.name: replica for replica in replicas}

    def of(self, tier: str) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.tier == tier]

    def start(self, model: Path) -> None:
        wiring = {
            tier: f"--{tier}={','.join(replica.address for replica in self.of(tier))}"
            for tier in ("encoder", "decoder")
        }
        for replica in self.replicas.values():
            own = {
                "gateway": [f"--port={replica.http_port}", f"--grpc-port={replica.port}"],
                "encoder": [f"--port={replica.port}"],
                "decoder": [f"--port={replica.port}", wiring["encoder"]],
            }[replica.tier]
            if replica.tier == "gateway":
                own += wiring.values()
            flags = [f"--host={replica.host}", *own, *FLAGS[replica.tier]]
            replica.arguments = [replica.tier, str(model), *flags, "--exit-with-stdin"]
            replica.start()

    def is_whole(self) -> bool:
        """Whether every gateway uses every encoder and decoder."""
        for replica in self.replicas.values():
            if replica.process.poll() is not None:
                sys.exit(f"{replica.name} has ended by itself. See {replica.log}")
        whole = len(self.of("encoder")), len(self.of("decoder"))
        return all(ready_counts(gateway.url) == whole for gateway in self.of("gateway"))

    def wait_until_whole(self) -> None:
        if not _within_patience(self.is_whole):
            sys.exit(f"The pool was not whole after {PATIENCE_S} s.")

    def held_when_idle(self) -> int:
        """The requests, leases, blocks and bytes that the replicas never give back."""

        def held() -> int:
            replicas = (*self.of("encoder"), *self.of("decoder"))
            return sum(held_by(replica.tier, replica.address) for replica in replicas)

        self.wait_until_whole()
        _within_patience(lambda: not held())
        return held()


def _within_patience(condition: Callable[[], bool]) -> bool:
    give_up_at = time.monotonic() + PATIENCE_S
    while not (is_met := condition()) and time.monotonic() < give_up_at:
        time.sleep(0.5)
    return is_met


def replicas_in(folder: Path, gateways: int = 1) -> list[Replica]:
    counts = {"encoder": 2, "decoder": 2, "gateway": gateways}
    return [Replica(folder / f"{tier}-{n + 1}") for tier in counts for n in range(counts[tier])]


@contextmanager
def running(model: Path, replicas: Sequence[Replica]) -> Iterator[Pool]:
    pool = Pool(replicas)
    with reserved_ports(2 * len(replicas)) as ports:
        for replica in replicas:
            replica.port, replica.http_port = ports.pop(), ports.pop()
        pool.start(model)
        try:
            pool.wait_until_whole()
            yield pool
        finally:
            for replica in reversed(replicas):
                replica.stop()


def tiny_model_in(folder: Path) -> Path:
    """Writes the model once, so that a job in this folder can resume."""
    model = folder / "model"
    if not model.exists():
        from tests.support.models import tiny_model

        unfinished = folder / "model.tmp"
        unfinished.mkdir(parents=True, exist_ok=True)
        tiny_model.write(unfinished).rename(model)
    return model


def first_traceback(services: Sequence[Service]) -> str:
    for service in services:
        _, word, rest = service.log.read_text().partition("Traceback")
        if word:
            return f"{service.name}: {word}{rest[:3000]}"
    return ""


def outcomes(pool: Pool) -> Counter[str]:
    """Counts the gateways' requests by their outcome. A job's own retries would hide the errors."""
    counts: Counter[str] = Counter()
    for gateway in pool.of("gateway"):
        with gateway.log.open() as log:
            for line in log:
                counts["failover"] += "goes on after" in line
                if line.startswith("{") and line.endswith("}\n"):
                    with suppress(json.JSONDecodeError):  # A kill can cut a line.
                        counts[json.loads(line)["outcome"]] += 1
    return counts
