"""`tandem gateway`, `tandem encoder` and `tandem decoder`: one tier, as a pod runs it."""

import os
from typing import Any

import click

from tandem import flags, process
from tandem.flags import Flag

_SUPERVISED = Flag("exit-with-stdin", bool, False, "Stop when standard input closes.")
_PROCESS = (flags.LOG_LEVEL, _SUPERVISED)


@click.command()
@flags.model_argument
@flags.taking(flags.GATEWAY, (flags.ENCODER_ADDRESS, flags.DECODER_ADDRESS), _PROCESS)
def gateway(log_level: str, exit_with_stdin: bool, **settings: Any) -> None:
    """Run the gateway tier: HTTP and gRPC for clients."""
    process.prepare("gateway", log_level, exit_with_stdin)
    from tandem_gateway.server import Settings, serving

    process.run_until_stopped(serving(Settings(**settings)))


@click.command()
@flags.model_argument
@flags.taking((flags.HOST, Flag("port", flags.PORT, 50052, "The gRPC port.")))
@flags.taking(flags.ENCODER, _PROCESS)
def encoder(log_level: str, exit_with_stdin: bool, **settings: Any) -> None:
    """Run the encoder tier: media and the vision tower."""
    process.prepare("encoder", log_level, exit_with_stdin)
    _prepare_to_compute(settings)
    from tandem_encoder.server import Settings, serving

    process.run_until_stopped(serving(Settings(**settings)))


@click.command()
@flags.model_argument
@flags.taking((flags.HOST, Flag("port", flags.PORT, 50053, "The gRPC port.")))
@flags.taking((flags.ENCODER_ADDRESS,), flags.DECODER, _PROCESS)
def decoder(log_level: str, exit_with_stdin: bool, **settings: Any) -> None:
    """Run the decoder tier: the KV cache and generation."""
    process.prepare("decoder", log_level, exit_with_stdin)
    _prepare_to_compute(settings)
    from tandem_decoder.server import Settings, serving

    process.run_until_stopped(serving(Settings(**settings)))


def _prepare_to_compute(settings: dict[str, Any]) -> None:
    if settings["dtype"] == "auto":
        settings["dtype"] = "bfloat16"
    # Read when torch loads. Its idle threads would spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
