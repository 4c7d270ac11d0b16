"""`tandem serve`: all three tiers on this machine."""

import logging
from contextlib import suppress
from typing import Any

import click

from tandem import flags, launcher, process
from tandem_core import rpc

log = logging.getLogger(__name__)


@click.command()
@flags.model_argument
@flags.taking(flags.SERVING)
def serve(model: str, **settings: Any) -> None:
    """Serve MODEL, a hub name or a folder, over HTTP and gRPC."""
    process.set_up_logging("tandem", settings["log_level"])
    process.interrupt_on_termination()
    with suppress(KeyboardInterrupt), launcher.launch(model, settings) as tiers:
        url = f"http://{rpc.address(settings['host'], settings['port'])}"
        log.info("Ready: %s to chat, %s/v1, and gRPC on %s", url, url, tiers.grpc_address)
        tiers.watch()
