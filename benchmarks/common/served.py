"""Runs `tandem serve` for a benchmark, and inspects its processes, memory and open work."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import grpc
import httpx
import psutil

from tandem.launcher.ports import reserved_ports
from tandem_core.v1 import decoder_pb2, decoder_pb2_grpc, encoder_pb2, encoder_pb2_grpc


class Served:
    def __init__(self, launcher: psutil.Process, port: int, grpc_port: int) -> None:
        self.launcher = launcher
        self.url = f"http://127.0.0.1:{port}"
        self.address = f"127.0.0.1:{grpc_port}"

    def replicas(self, tier: str) -> list[psutil.Process]:
        """The processes of a tier, oldest first."""
        found = []
        for child in self.launcher.children():
            with suppress(psutil.Error):
                if tier in child.cmdline():
                    found.append(child)
        return sorted(found, key=lambda child: (child.create_time(), child.pid))

    def counts(self) -> tuple[int, int]:
        return ready_counts(self.url)

    def megabytes(self) -> float:
        return sum(each.memory_info().rss for each in self.launcher.children(True)) / 1e6

    def peak_gigabytes(self) -> dict[str, float]:
        """Peak resident memory, by command. Linux only."""
        peaks: defaultdict[str, float] = defaultdict(float)
        for process in (self.launcher, *self.launcher.children(recursive=True)):
            name = {"serve", "gateway", "encoder", "decoder"} & set(process.cmdline())
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes = int(status.partition("VmHWM:")[2].split()[0])
            peaks[name.pop() if name else "media workers"] += kibibytes * 1024 / 1e9
        return peaks

    def held(self) -> int:
        tiers = ("encoder", "decoder")
        return sum(
            held_by(tier, address_of(each)) for tier in tiers for each in self.replicas(tier)
        )


def ready_counts(url: str) -> tuple[int, int]:
    """The numbers of encoders and of decoders that a gateway finds ready."""
    with suppress(httpx.TransportError):
        # There is no TLS here, and loading certificates each time would slow a starting server.
        ready = httpx.get(f"{url}/ready", trust_env=False, verify=False).json()
        return ready.get("encoders", 0), ready.get("decoders", 0)
    return 0, 0


def held_by(tier: str, address: str) -> int:
    """The sum of a replica's open requests, leases, blocks and reservations. 0 when idle."""
    with grpc.insecure_channel(address) as channel:
        if tier == "encoder":
            describe = encoder_pb2_grpc.EncoderStub(channel).DescribeEncoder
            state = describe(encoder_pb2.DescribeEncoderRequest(), timeout=30)
            return state.open_requests + state.open_leases + state.queued_units
        describe = decoder_pb2_grpc.DecoderStub(channel).DescribeDecoder
        state = describe(decoder_pb2.DescribeDecoderRequest(), timeout=30)
    reserved = state.used_blocks + state.reserved_embedding_bytes
    return state.open_requests + state.queued_tokens + reserved


@contextmanager
def serving(model: str | Path, *flags: str, log: IO[str] | None = None) -> Iterator[Served]:
    command = [sys.executable, "-m", "tandem", "serve", model, *flags]
    with (
        reserved_ports(2) as (port, grpc_port),
        subprocess.Popen(
            [*command, f"--port={port}", f"--grpc-port={grpc_port}"], stderr=log
        ) as process,
    ):
        try:
            served = Served(psutil.Process(process.pid), port, grpc_port)
            while served.counts() == (0, 0):
                if process.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.2)
            yield served
        finally:
            process.terminate()


def address_of(replica: psutil.Process) -> str:
    port = next(word for word in replica.cmdline() if word.startswith("--port="))
    return f"127.0.0.1:{port.removeprefix('--port=')}"
