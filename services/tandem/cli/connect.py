"""What commands that call a gateway share: a running one, or tiers started for the occasion."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from tandem import Client, flags, launch, process
from tandem.cli.media import as_text
from tandem.flags import Flag
from tandem_core.errors import ModelNotFound

_OWN_TIERS = (*flags.COMPUTE, *flags.MEDIA_LIMITS)
CONNECTING = (
    Flag("server", str, None, "A running gateway's HOST:GRPC_PORT. Without it, tiers are started."),
    flags.MODEL,
    *_OWN_TIERS,
)

log = logging.getLogger(__name__)


@contextmanager
def client_for(settings: Mapping[str, Any]) -> Iterator[Client]:
    """`settings` holds the values of the CONNECTING flags, and maybe others."""
    if not settings["server"]:
        log.info("Loading %s", settings["model"])
        process.interrupt_on_termination()
        with launch(settings["model"], **{f.key: settings[f.key] for f in _OWN_TIERS}) as client:
            yield client
        return
    for flag in _OWN_TIERS:
        if _was_typed(flag.key):
            raise click.UsageError(f"--{flag.name} is the server's to set, so not with --server.")
    with Client(as_text(settings["server"])) as client:
        if _was_typed("model") and (served := client.describe().name) != settings["model"]:
            raise ModelNotFound.instead_of(settings["model"], served)
        yield client


def _was_typed(key: str) -> bool:
    return click.get_current_context().get_parameter_source(key) is ParameterSource.COMMANDLINE
