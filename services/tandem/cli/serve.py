"""`tandem serve`: all three tiers on this machine."""

import logging
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import click

from tandem import launcher, process
from tandem.cli import flags
from tandem_core import rpc

_WILDCARDS = {"0.0.0.0": launcher.LOOPBACK, "::": "::1"}

log = logging.getLogger(__name__)


@click.command()
@flags.model_argument
@flags.taking(flags.GATEWAY, flags.DECODER, flags.ENCODER, (flags.LOG_LEVEL,))
def serve(model: str, **settings: Any) -> None:
    """Serve MODEL, a hub name or a folder, over HTTP and gRPC."""
    process.set_up_logging("tandem", settings["log_level"])
    with suppress(KeyboardInterrupt), local_tiers(model, settings) as tiers:
        http_address = rpc.address(settings["host"], settings["port"])
        log.info("Ready: http://%s/v1, and gRPC on %s", http_address, tiers.grpc_address)
        tiers.watch()


@contextmanager
def local_tiers(model: str, settings: Mapping[str, Any]) -> Iterator[launcher.Tiers]:
    host = settings["host"]
    # Tried first, or another server on these ports could pass for our gateway being ready.
    rpc.listen(host, settings["port"], "--port").close()
    rpc.listen(host, settings["grpc_port"], "--grpc-port").close()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup's choice stands.
            signal.signal(stop, signal.default_int_handler)
    groups = {"gateway": flags.GATEWAY, "encoder": flags.ENCODER, "decoder": flags.DECODER}
    arguments = {
        tier: flags.as_arguments((*group, flags.LOG_LEVEL), settings)
        for tier, group in groups.items()
    }
    grpc_address = rpc.address(_WILDCARDS.get(host, host), settings["grpc_port"])
    with launcher.launch(model, arguments, grpc_address) as tiers:
        yield tiers
