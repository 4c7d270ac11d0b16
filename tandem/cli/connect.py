"""What commands that call a gateway share: a running one, or tiers started for the occasion."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from tandem import Client, flags, launch
from tandem.cli.media import as_text
from tandem.flags import Flag
from tandem.process import lifecycle
from tandem_core.errors import ModelNotFound

OWN_TIERS = (*flags.COMPUTE, *flags.FITTING, *flags.MEDIA_LIMITS)
_TLS = (
    Flag("ssl-ca-certs", str, None, "The authority of the server's certificate, if not public."),
    Flag("ssl-server-name", str, None, "The name in that certificate, if not the server's host."),
)
SERVER = (
    Flag(
        "server", str, None, "A gateway's [grpcs://]HOST:GRPC_PORT. Without it, tiers are started."
    ),
    Flag("api-key", str, None, "The gateway's key. Set TANDEM_API_KEY instead, which `ps` hides."),
    *_TLS,
)
CONNECTING = (*SERVER, flags.MODEL, *OWN_TIERS)

log = logging.getLogger(__name__)


@contextmanager
def client_for(settings: Mapping[str, Any]) -> Iterator[Client]:
    """`settings` holds the values of the CONNECTING flags, and maybe others."""
    model = settings["model"]
    with connected(model, settings, OWN_TIERS) as client:
        is_named = settings["server"] and was_typed("model")
        if is_named and (served := client.describe().name) != model:
            raise ModelNotFound.instead_of(model, served)
        yield client


@contextmanager
def connected(model: str, settings: Mapping[str, Any], serving: Sequence[Flag]) -> Iterator[Client]:
    """To --server, or else to tiers that are started for `model` with the `serving` flags."""
    if not settings["server"]:
        for flag in _TLS:
            if was_typed(flag.key):
                raise click.UsageError(f"--{flag.name} needs --server.")
        log.info("Loading %s", model)
        lifecycle.interrupt_on_termination()
        own = {flag.key: settings[flag.key] for flag in (*serving, flags.API_KEY)}
        with launch(model, **own) as client:
            yield client
        return
    for flag in serving:
        if was_typed(flag.key):
            raise click.UsageError(f"--{flag.name} is the server's to set, so not with --server.")
    access = {flag.key: settings[flag.key] for flag in (flags.API_KEY, *_TLS)}
    with Client(as_text(settings["server"]), **access) as client:
        yield client


def was_typed(key: str) -> bool:
    return click.get_current_context().get_parameter_source(key) is ParameterSource.COMMANDLINE
