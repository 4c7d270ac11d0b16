"""`tandem serve`: runs all three tiers on this machine."""

import logging
import signal
from contextlib import suppress
from typing import Any

import click

from tandem import flags
from tandem.cli.other_servers.translation import TranslatingCommand, Translation
from tandem.process import lifecycle
from tandem_core.runtime.addresses import format_address

log = logging.getLogger(__name__)


@click.command(cls=TranslatingCommand)
@flags.model_argument
@flags.taking(flags.SERVING)
@click.pass_obj
def serve(translation: Translation, /, model: str, **settings: Any) -> None:
    """Serve MODEL, a Hugging Face model name or a folder, over HTTP and gRPC.

    The flags of `vllm serve` and `lmdeploy serve api_server` work too.
    """
    from tandem.launcher.tiers import launch_tiers

    lifecycle.set_up_logging("tandem", settings["log_level"])
    translation.apply(model, settings["revision"])
    lifecycle.interrupt_on_termination()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    with suppress(KeyboardInterrupt), launch_tiers(model, settings) as tiers:
        terminated = lifecycle.drain_on_termination()
        tiers.supervisor.forward(signal.SIGUSR1)
        scheme = "https" if tiers.certificate else "http"
        url = f"{scheme}://{format_address(settings['host'], settings['port'])}"
        log.info("Ready: %s to chat, %s/v1, and gRPC on %s", url, url, tiers.grpc_address)
        while not terminated.is_set():
            tiers.supervisor.poll()
        tiers.supervisor.drain_gateways()
