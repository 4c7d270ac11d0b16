"""`tandem gateway`, `tandem encoder` and `tandem decoder`: one tier, as a pod runs it."""

import os
from typing import Any

import click

from tandem import flags
from tandem.flags import Flag
from tandem.process import TierProcess

_PROCESS = (
    *flags.PROCESS,
    Flag("exit-with-stdin", bool, False, "Stop when standard input closes."),
)


@click.command()
@flags.model_argument
@flags.taking(flags.GATEWAY, (flags.ENCODER_ADDRESS, flags.DECODER_ADDRESS), _PROCESS)
def gateway(**settings: Any) -> None:
    """Run the gateway tier: HTTP and gRPC for clients."""
    process = _process("gateway", settings)
    from tandem_gateway.server import Settings, serving

    process.run(serving(Settings(**settings)))


@click.command()
@flags.model_argument
@flags.taking((flags.HOST, Flag("port", flags.PORT, 50052, "The gRPC port.")))
@flags.taking(flags.ENCODER, _PROCESS)
def encoder(**settings: Any) -> None:
    """Run the encoder tier: media and the vision tower."""
    process = _process("encoder", settings)
    _prepare_to_compute()
    from tandem_encoder.server import Settings, serving

    process.run(serving(Settings(**settings)))


@click.command()
@flags.model_argument
@flags.taking((flags.HOST, Flag("port", flags.PORT, 50053, "The gRPC port.")))
@flags.taking((flags.ENCODER_ADDRESS,), flags.DECODER, _PROCESS)
def decoder(**settings: Any) -> None:
    """Run the decoder tier: the KV cache and generation."""
    process = _process("decoder", settings)
    _prepare_to_compute()
    from tandem_decoder import group
    from tandem_decoder.server import serving
    from tandem_decoder.settings import Settings

    chosen = Settings(**settings)
    if (place := group.Place.of(chosen)).ranks.rank > 0:
        group.follow(chosen, place)
    process.run(serving(chosen, place))


def _process(tier: str, settings: dict[str, Any]) -> TierProcess:
    """Takes its own flags out of `settings`."""
    return TierProcess(tier, **{flag.key: settings.pop(flag.key) for flag in _PROCESS})


def _prepare_to_compute() -> None:
    # Read when torch loads. Its idle threads would spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
