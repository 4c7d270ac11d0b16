"""Runs the three tiers on this machine, as child processes with their own commands."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import grpc

from tandem import flags
from tandem_core import rpc
from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import DeadlineExceeded, StartupError, Unavailable
from tandem_core.v1.gateway_pb2 import DescribeModelRequest
from tandem_core.v1.gateway_pb2_grpc import GatewayStub

LOOPBACK = "127.0.0.1"
_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}
_POLL_S = 0.1
_STOP_GRACE_S = 5.0


@dataclass(frozen=True, slots=True)
class Tiers:
    grpc_address: str
    processes: Mapping[str, subprocess.Popen[bytes]]

    def check_alive(self) -> None:
        for name, process in self.processes.items():
            if (status := process.poll()) is not None:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                raise StartupError(
                    f"The {name} stopped with {how}. The other tiers are stopped too."
                )

    def watch(self) -> None:
        """Returns only by raising: when a tier stops, or at a signal."""
        while True:
            self.check_alive()
            time.sleep(_POLL_S)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def launch(model: str, settings: Mapping[str, Any]) -> Iterator[Tiers]:
    """Yields once all tiers can serve. `settings` has values for the flags of `tandem serve`."""
    host = settings["host"]
    # Tried first, or another server on these ports could pass for our gateway being ready.
    rpc.listen(host, settings["port"], "--port").close()
    rpc.listen(host, settings["grpc_port"], "--grpc-port").close()
    grpc_address = rpc.address(_WILDCARDS.get(host, host), settings["grpc_port"])
    groups = {"gateway": flags.GATEWAY, "encoder": flags.ENCODER, "decoder": flags.DECODER}
    arguments = {
        tier: flags.as_arguments((*group, flags.LOG_LEVEL), settings)
        for tier, group in groups.items()
    }
    folder = Checkpoint.find(model).folder  # Downloaded here, once, where its progress shows.
    encoder_port, decoder_port = free_ports(2)
    encoder = f"--encoder={LOOPBACK}:{encoder_port}"
    with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:
        wiring = {
            "gateway": [
                f"--served-model-name={model}",
                f"--spool-dir={scratch}",
                encoder,
                f"--decoder={LOOPBACK}:{decoder_port}",
            ],
            "encoder": [f"--host={LOOPBACK}", f"--port={encoder_port}", f"--spool-dir={scratch}"],
            "decoder": [f"--host={LOOPBACK}", f"--port={decoder_port}", encoder],
        }
        processes: dict[str, subprocess.Popen[bytes]] = {}
        try:
            for name, own in wiring.items():
                processes[name] = _start([name, str(folder), *own, *arguments[name]])
            tiers = Tiers(grpc_address, processes)
            _wait_until_ready(tiers)
            yield tiers
        finally:
            _stop(list(processes.values()))


def _start(arguments: Sequence[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # -P, so that a file in the current folder cannot pose as a module.
        [sys.executable, "-P", "-m", "tandem", *arguments, "--exit-with-stdin"],
        stdin=subprocess.PIPE,
        stdout=2,  # Not sys.stderr, which in a notebook is no file.
        start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the rest.
    )


def _wait_until_ready(tiers: Tiers) -> None:
    with grpc.insecure_channel(tiers.grpc_address, rpc.CHANNEL_OPTIONS) as channel:
        while True:
            tiers.check_alive()
            with suppress(Unavailable, DeadlineExceeded), rpc.calling("The gateway"):
                GatewayStub(channel).DescribeModel(DescribeModelRequest(), timeout=5)
                return
            time.sleep(_POLL_S)


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    try:
        for process in processes:
            process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + _STOP_GRACE_S
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.communicate()
