"""Gives a command its client: for the gateway at --server, or for tiers that it starts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from tandem import Client, flags, launch
from tandem.cli.media import as_text
from tandem.process import lifecycle
from tandem_core.runtime.flags import Flag

# The flags for tiers that a command starts itself.
LOCAL_TIER_FLAGS = (*flags.CHECKPOINT, *flags.COMPUTE, *flags.MEMORY, *flags.MEDIA_LIMITS)
_TLS = (
    Flag("ssl-ca-certs", str, None, "The CA file for the server's certificate, if private."),
    Flag("ssl-server-name", str, None, "The name in the certificate, if not the server's host."),
)
SERVER = (
    Flag("server", str, None, "A gateway's [grpcs://]HOST:GRPC_PORT. By default, start the tiers."),
    Flag(
        "api-key", str, None, "The gateway's key. Prefer TANDEM_API_KEY, which `ps` does not show."
    ),
    *_TLS,
)
CONNECTING = (*SERVER, flags.MODEL, *LOCAL_TIER_FLAGS)

log = logging.getLogger(__name__)


@contextmanager
def client_for(settings: Mapping[str, Any]) -> Iterator[Client]:
    """`settings` must have the values of the CONNECTING flags."""
    model = settings["model"]
    with connected(model, settings, LOCAL_TIER_FLAGS) as client:
        if settings["server"] and is_on_command_line("model") and client.describe().name != model:
            client.tokenize("?", model=model)  # Raises ModelNotFound, unless it is an alias.
        yield client


@contextmanager
def connected(model: str, settings: Mapping[str, Any], serving: Sequence[Flag]) -> Iterator[Client]:
    """Connects to --server. Without it, starts tiers for `model` with the `serving` flags."""
    if not settings["server"]:
        for flag in _TLS:
            if is_on_command_line(flag.key):
                raise click.UsageError(f"--{flag.name} needs --server.")
        log.info("Loading %s", model)
        lifecycle.interrupt_on_termination()
        tier_settings = {flag.key: settings[flag.key] for flag in serving}
        with launch(model, api_key=settings["api_key"], **tier_settings) as client:
            yield client
        return
    for flag in serving:
        if is_on_command_line(flag.key):
            raise click.UsageError(f"--{flag.name} is the server's to set, so not with --server.")
    tls = {flag.key: settings[flag.key] for flag in _TLS}
    with Client(as_text(settings["server"]), api_key=settings["api_key"], **tls) as client:
        yield client


def is_on_command_line(key: str) -> bool:
    """Whether the flag is on the command line, as opposed to a variable or a default."""
    return click.get_current_context().get_parameter_source(key) is ParameterSource.COMMANDLINE
