"""Starts each tier as a child process, with the addresses of the others."""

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
from tandem.launcher.ports import reserved_ports
from tandem.launcher.supervisor import Child, Supervisor
from tandem_core.api import api_keys
from tandem_core.errors import DeadlineExceeded, Unavailable
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import LOOPBACK, format_address, listen_on

_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True, slots=True)
class Tiers:
    grpc_address: str
    supervisor: Supervisor
    api_key: str | None = field(repr=False)
    certificate: Certificate | None

    def client(self, timeout: float | None = None) -> Client:
        """Returns a client that trusts the gateway's certificate, whichever host name it has."""
        certificate = self.certificate
        return Client(
            self.grpc_address,
            timeout=timeout,
            api_key=self.api_key,
            ssl_ca_certs=certificate.chain_file if certificate else None,
            ssl_server_name=certificate.trust().server_name if certificate else None,
        )


@contextmanager
def launch_tiers(model: str, settings: Mapping[str, Any]) -> Iterator[Tiers]:
    """Yields once all tiers can serve. `settings` has values for the flags of `tandem serve`."""
    api_key = _flag_or_variable("api_key", settings)
    certfile = _flag_or_variable("ssl_certfile", settings)
    keyfile = _flag_or_variable("ssl_keyfile", settings)
    if api_key:
        api_keys.keys_in(api_key)  # Rejects a malformed key before anything starts.
    certificate = Certificate.of_api(certfile, keyfile)
    host, grpc_port = settings["host"], settings["grpc_port"]
    replicas = settings.get("encoders", 1) + settings.get("decoders", 1)
    with ExitStack() as stack:
        # Bind the gateway's ports for a moment, so that they are not reserved for another tier.
        # This also fails if a server already listens there. It would be mistaken for the gateway.
        with (
            listen_on(host, settings["port"], "--port"),
            listen_on(host, grpc_port, "--grpc-port"),
        ):
            # Download once, here, where progress is shown. All tiers then get one revision.
            chosen = {flag.key: _flag_or_variable(flag.key, settings) for flag in flags.CHECKPOINT}
            checkpoint = Checkpoint.from_settings({"model": model, **chosen})
            address = _WILDCARDS.get(host, host), grpc_port
            ports = stack.enter_context(reserved_ports(2 * replicas))
            children = _children(model, checkpoint, address, iter(ports), settings, api_key)
        scratch = tempfile.TemporaryDirectory(prefix="tandem-", dir=settings.get("spool_dir"))
        supervisor = Supervisor(children, Path(stack.enter_context(scratch)))
        stack.enter_context(supervisor.running())
        scheme = "grpcs://" if certificate else ""
        grpc_address = scheme + format_address(*address)
        tiers = Tiers(grpc_address, supervisor, api_key, certificate)
        _wait_until_ready(tiers)
        yield tiers


def _flag_or_variable(key: str, settings: Mapping[str, Any]) -> str | None:
    """Returns the value that the gateway will see. It inherits this process's variables."""
    flag, given = flags.SERVING_BY_KEY[key], settings.get(key)
    flag.check_not_empty(given)
    return (os.environ.get(flag.variable) if given is None else given) or None


def _children(
    model: str,
    checkpoint: Checkpoint,
    gateway_address: tuple[str, int],
    free_ports: Iterator[int],
    settings: Mapping[str, Any],
    api_key: str | None,
) -> list[Child]:
    """Returns the gateway, then the replicas. Each replica takes two of `free_ports`."""
    pools = placement.place(placement.Machine.detect(checkpoint, settings), settings)
    replicas = pools["encoder"] + pools["decoder"]
    for replica in replicas:
        replica.update(host=LOOPBACK, port=next(free_ports), metrics_port=next(free_ports))

    shared = {
        **settings,
        **checkpoint.as_settings(),
        "encoder": _addresses(pools["encoder"], "port"),
        "decoder": _addresses(pools["decoder"], "port"),
        "tier_metrics": _addresses(replicas, "metrics_port"),
        "exit_with_stdin": True,
        "api_key": None,  # Child passes it in a variable.
    }
    if shared.get("served_model_name") is None:
        shared["served_model_name"] = model  # The gateway's own MODEL is the local folder.

    def arguments(tier: str, values: Mapping[str, Any]) -> list[str]:
        tier_flags = flags.as_arguments(flags.TIER_COMMANDS[tier], values)
        return [tier, str(checkpoint.folder), *tier_flags]

    children = [Child("gateway", arguments("gateway", shared), gateway_address, api_key)]
    for tier, pool in pools.items():
        for replica in pool:
            port = replica["port"]
            name = tier if len(pool) == 1 else f"{tier} on port {port}"
            children.append(Child(name, arguments(tier, shared | replica), (LOOPBACK, port)))
    return children


def _addresses(replicas: list[dict[str, Any]], port_key: str) -> str:
    return ",".join(format_address(LOOPBACK, replica[port_key]) for replica in replicas)


def _wait_until_ready(tiers: Tiers) -> None:
    with tiers.client(timeout=5) as client:
        while True:
            tiers.supervisor.poll()
            if tiers.supervisor.all_have_listened:
                with suppress(Unavailable, DeadlineExceeded):
                    client.describe()
                    return
