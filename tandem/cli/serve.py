"""`tandem serve`: runs all three tiers on this machine."""

import logging
import signal
import threading
from contextlib import suppress
from typing import Any

import click

from tandem import flags
from tandem.process import lifecycle
from tandem_core.runtime.addresses import format_address

log = logging.getLogger(__name__)


@click.command()
@flags.model_argument
@flags.taking(flags.SERVING)
def serve(model: str, **settings: Any) -> None:
    """Serve MODEL, a Hugging Face model name or a folder, over HTTP and gRPC."""
    from tandem.launcher.tiers import launch_tiers

    lifecycle.set_up_logging("tandem", settings["log_level"])
    lifecycle.interrupt_on_termination()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    with suppress(KeyboardInterrupt), launch_tiers(model, settings) as tiers:
        terminated = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        signal.signal(signal.SIGUSR1, lambda number, _: tiers.supervisor.send_signal(number))
        scheme = "https" if tiers.certificate else "http"
        url = f"{scheme}://{format_address(settings['host'], settings['port'])}"
        log.info("Ready: %s to chat, %s/v1, and gRPC on %s", url, url, tiers.grpc_address)
        while not terminated.is_set():
            tiers.supervisor.poll()
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # A second SIGTERM stops at once.
        tiers.drain()
