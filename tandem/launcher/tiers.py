"""Wires up the tiers on this machine, each a child process with its own command."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem import flags
from tandem.client.synchronous import Client
from tandem.launcher import placement
from tandem.launcher.ports import LOOPBACK, reserved_ports
from tandem.launcher.supervisor import Child, Supervisor
from tandem_core.api import api_keys
from tandem_core.errors import DeadlineExceeded, Unavailable
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address, listen_on

_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}
_FLAGS = {"gateway": flags.GATEWAY, "encoder": flags.ENCODER, "decoder": flags.DECODER}


@dataclass(frozen=True, slots=True)
class Tiers:
    grpc_address: str
    gateway: Child
    supervisor: Supervisor
    api_key: str | None = field(repr=False)
    certificate: Certificate | None

    def client(self, timeout: float | None = None) -> Client:
        """It trusts the gateway's own certificate, which need not be for this address."""
        pin = self.certificate
        return Client(
            self.grpc_address,
            timeout=timeout,
            api_key=self.api_key,
            ssl_ca_certs=pin.chain_file if pin else None,
            ssl_server_name=pin.trust().server_name if pin else None,
        )

    def drain(self) -> None:
        """The gateway alone, since the answers that it waits for need the other tiers."""
        self.supervisor.stop_restarting()
        self.gateway.process.terminate()
        self.gateway.process.wait()


@contextmanager
def launch_tiers(model: str, settings: Mapping[str, Any]) -> Iterator[Tiers]:
    """Yields once all tiers can serve. `settings` has values for the flags of `tandem serve`."""
    api_key, certfile, keyfile = (_as_children_see(flag, settings) for flag in flags.FRONT_GUARDS)
    if api_key:
        api_keys.keys_in(api_key)
    certificate = Certificate.of_front(certfile, keyfile)
    host, grpc_port = settings["host"], settings["grpc_port"]
    replicas = settings.get("encoders", 1) + settings.get("decoders", 1)
    with ExitStack() as stack:
        # Held for now, or another server there could pass for ours, or an inner tier take the port.
        with (
            listen_on(host, settings["port"], "--port"),
            listen_on(host, grpc_port, "--grpc-port"),
        ):
            checkpoint = Checkpoint.find(model)  # Downloaded here, once, where its progress shows.
            front = _WILDCARDS.get(host, host), grpc_port
            free = stack.enter_context(reserved_ports(2 * replicas))
            children = _children(model, checkpoint, front, free, settings, api_key)
        scratch = tempfile.TemporaryDirectory(prefix="tandem-", dir=settings.get("spool_dir"))
        supervisor = Supervisor(children, Path(stack.enter_context(scratch)))
        stack.enter_context(supervisor.running())
        address = "grpcs://" * bool(certificate) + format_address(*front)
        tiers = Tiers(address, children[0], supervisor, api_key, certificate)
        _wait_until_ready(tiers)
        yield tiers


def _as_children_see(flag: flags.Flag, settings: Mapping[str, Any]) -> str | None:
    """They inherit this process's variables."""
    flag.refuse_empty(given := settings.get(flag.key))
    return given or os.environ.get(flag.variable) or None


def _children(
    model: str,
    checkpoint: Checkpoint,
    front: tuple[str, int],
    free: list[int],
    settings: Mapping[str, Any],
    api_key: str | None,
) -> list[Child]:
    """The gateway comes first. `free` has a gRPC port and a metrics port for each replica."""

    def arguments(tier: str, *wiring: str, **placed: Any) -> list[str]:
        values = {**settings, **placed, flags.API_KEY.key: None}
        own = flags.as_arguments((*_FLAGS[tier], *flags.PROCESS), values)
        return [tier, str(checkpoint.folder), *wiring, *own]

    encoders, replicas = settings.get("encoders", 1), len(free) // 2
    ports = {"encoder": free[:encoders], "decoder": free[encoders:replicas]}
    metrics_ports = dict(zip(free[:replicas], free[replicas:], strict=True))
    shown = "--tier-metrics=" + ",".join(format_address(LOOPBACK, port) for port in free[replicas:])
    pools = {
        tier: f"--{tier}=" + ",".join(format_address(LOOPBACK, port) for port in ports[tier])
        for tier in ports
    }
    gateway = arguments("gateway", f"--served-model-name={model}", shown, *pools.values())
    children = [Child("gateway", gateway, front, api_key)]
    placements = placement.place(placement.Machine.look(checkpoint, settings), settings)
    for tier in ports:
        for port, placed in zip(ports[tier], placements[tier], strict=True):
            wiring = [
                f"--host={LOOPBACK}",
                f"--port={port}",
                f"--metrics-port={metrics_ports[port]}",
            ]
            wiring += [pools["encoder"]] * (tier == "decoder")
            name = tier if len(ports[tier]) == 1 else f"{tier} on port {port}"
            children.append(Child(name, arguments(tier, *wiring, **placed), (LOOPBACK, port)))
    return children


def _wait_until_ready(tiers: Tiers) -> None:
    with tiers.client(timeout=5) as client:
        while True:
            tiers.supervisor.check()
            if tiers.supervisor.all_have_listened:
                with suppress(Unavailable, DeadlineExceeded):
                    client.describe()
                    return
