"""Starts the tiers of a checkout over the stand-in, and reads their counters."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import httpx

from tandem.launcher.ports import reserved_ports

ROOT = Path(__file__).resolve().parents[2]
TIERS = ("gateway", "encoder", "decoder")
_START_TIMEOUT_S, _STOP_TIMEOUT_S = 600, 20
# The same limits for every checkout, whatever its defaults are.
_DECODER_LIMITS = (
    "--max-model-len=16384",
    "--max-num-batched-tokens=2048",
    "--max-queued-requests=1024",
    "--max-queued-tokens=4000000",
)

Counters = dict[str, defaultdict[str, float]]  # By tier, and then by name.


@dataclass
class Tiers:
    http_port: int
    grpc_port: int
    processes: dict[str, subprocess.Popen] = field(default_factory=dict)
    controls: dict[str, Connection] = field(default_factory=dict)

    def ask(self, *request: str) -> Counters:
        """Sends the request to each tier. Every answer holds the tier's counters."""
        for control in self.controls.values():
            control.send(request)
        return {tier: defaultdict(float, each.recv()) for tier, each in self.controls.items()}

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            for tier, process in self.processes.items():
                if process.poll() is not None:
                    raise RuntimeError(f"The {tier} ended with status {process.returncode}.")
            with suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{self.http_port}/ready"
                if httpx.get(url, trust_env=False, verify=False).is_success:
                    return
            time.sleep(0.2)
        raise RuntimeError(f"The tiers were not ready after {_START_TIMEOUT_S} s.")


@contextmanager
def running(
    checkout: Path,
    model: Path,
    log: Path,
    max_sequences: int,
    *,
    stream_interval: int | None = None,
    profiled: str | None = None,
    extra_s: float = 0,
) -> Iterator[Tiers]:
    """Yields before the tiers are ready. After an error, it prints the end of their log."""
    with reserved_ports(4) as ports, log.open("w") as output, ExitStack() as stack:
        http_port, grpc_port, encoder_port, decoder_port = ports
        encoder, gpu = f"--encoder=127.0.0.1:{encoder_port}", "--device=cuda"
        gateway = f"--grpc-port={grpc_port}", f"--decoder=127.0.0.1:{decoder_port}"
        decoder = [f"--max-num-seqs={max_sequences}", *_DECODER_LIMITS]
        if stream_interval is not None:
            decoder.append(f"--stream-interval={stream_interval}")
        flags = {
            "gateway": [f"--port={http_port}", encoder, *gateway],
            "encoder": [f"--port={encoder_port}", gpu],
            "decoder": [f"--port={decoder_port}", gpu, encoder, *decoder],
        }
        tiers = Tiers(http_port, grpc_port)
        for tier in TIERS:
            ours, theirs = Pipe()
            arguments = {
                "checkout": str(checkout.resolve()),
                "control": theirs.fileno(),
                "command": [tier, str(model), "--exit-with-stdin", *flags[tier]],
                "extra_s": extra_s,
                "is_profiled": tier == profiled,
            }
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.host.tier_process", json.dumps(arguments)],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            tiers.processes[tier] = stack.enter_context(process)
            tiers.controls[tier] = stack.enter_context(ours)
        try:
            yield tiers
        except Exception:
            lines = [line for line in log.read_text().splitlines() if not line.startswith("{")]
            print(f"The log of {checkout} ends with:", *lines[-60:], sep="\n", file=sys.stderr)
            raise
        finally:
            _stop(list(tiers.processes.values()))


def _stop(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.stdin.close()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
        process.kill()
