"""Captions 10,000 videos across a network that has partitions and loses packets.

    python -m benchmarks.faults.network [--rows N]

It needs root on Linux, iproute2 and nftables. The job and each of five replicas get a network
namespace of their own, joined by a bridge. The machine's own network is not changed.
Exits with 1 on a lost, doubled or wrong line, or if a replica keeps anything.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.faults.job import Fault, FaultyRun, parser_for
from benchmarks.faults.pool import Pool, Replica, replicas_in, running, tiny_model_in
from benchmarks.faults.videos import Videos

SUBNET = "10.77.0"
JOB_HOST = f"{SUBNET}.1"


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


def namespace_of(name: str) -> str:
    return f"tandem-{os.getpid()}-{name}"


@contextmanager
def namespace(name: str) -> Iterator[str]:
    ip("netns", "add", made := namespace_of(name))
    try:
        ip("-n", made, "link", "set", "lo", "up")
        yield made
    finally:
        ip("netns", "delete", made)


@contextmanager
def bridged(replicas: Sequence[Replica]) -> Iterator[None]:
    """Gives each replica a namespace and an address. The bridge is in the caller's namespace."""
    ip("link", "add", "name", "switch", "type", "bridge")
    ip("address", "add", f"{JOB_HOST}/24", "dev", "switch")
    ip("link", "set", "switch", "up")
    with ExitStack() as stack:
        for number, replica in enumerate(replicas, start=2):
            own = stack.enter_context(namespace(replica.name))
            replica.host = f"{SUBNET}.{number}"
            replica.python = ("ip", "netns", "exec", own, sys.executable)
            ip("link", "add", replica.name, "type", "veth", "peer", "name", "eth0", "netns", own)
            ip("link", "set", replica.name, "master", "switch", "up")
            ip("-n", own, "address", "add", f"{replica.host}/24", "dev", "eth0")
            ip("-n", own, "link", "set", "eth0", "up")
        yield


@contextmanager
def dropping(match: str, *replicas: Replica) -> Iterator[None]:
    """Drops the packets that arrive at these replicas and meet an nftables expression."""

    def nft(script: str) -> None:
        for replica in replicas:
            ip("netns", "exec", namespace_of(replica.name), "nft", script)

    rule = f'iifname "eth0" {match} drop'
    nft(f"table ip faults {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}")
    try:
        yield
    finally:
        nft("delete table ip faults")


@contextmanager
def partition(left: Sequence[Replica], right: Sequence[Replica]) -> Iterator[None]:
    def sent_by(replicas: Sequence[Replica]) -> str:
        return f"ip saddr {{ {', '.join(replica.host for replica in replicas)} }}"

    with dropping(sent_by(left), *right), dropping(sent_by(right), *left):
        yield


def faults(pool: Pool) -> Iterator[Fault]:
    everyone = list(pool.replicas.values())
    encoders, decoders, gateways = map(pool.of, ("encoder", "decoder", "gateway"))
    encoder, decoder = encoders[-1], decoders[-1]
    while True:
        yield "one decoder cut from one encoder", partition([decoder], [encoder])
        yield "10% of packets lost", dropping("numgen random mod 100 < 10", *everyone)
        yield "one decoder cut off", partition([decoder], encoders + gateways)
        yield "one encoder cut off", partition([encoder], decoders + gateways)
        yield "one decoder cut from all encoders", partition([decoder], encoders)
        yield "the gateway hears nothing from the job", dropping(f"ip saddr {JOB_HOST}", *gateways)
        yield "one encoder cut from all decoders", partition([encoder], decoders)
        yield "the gateway cut from all replicas", partition(gateways, encoders + decoders)
        yield "one decoder loses 40%", dropping("numgen random mod 100 < 40", decoder)


def main() -> int:
    parser = parser_for(__doc__, rows=10_000)  # A shorter job can end before the last faults.
    parser.set_defaults(fault_every=22)  # Calm seconds would let the job end before most faults.
    parser.add_argument("--in-namespace", action="store_true", help="set by the benchmark itself")
    args = parser.parse_args()
    if not args.in_namespace:
        # Ctrl-C reaches the child too, which needs time to delete its namespaces.
        signal.signal(signal.SIGINT, lambda *_: None)
        with namespace("job") as own:
            again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--in-namespace"]
            return subprocess.call(["ip", "netns", "exec", own, *again])
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        videos, replicas = Videos(folder, args.rows), replicas_in(folder)
        videos.write()
        with bridged(replicas), running(tiny_model_in(folder), replicas) as pool:
            run = FaultyRun(folder, videos, pool)
            run.run(faults(pool), args.fault_every, args.fault_lasts, most_s=math.inf)
            # The caches are still filling at the end of so short a job.
            is_right = run.report_pool(checks_growth=False) & run.report_lines()
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
