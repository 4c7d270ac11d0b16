"""`tandem gateway`, `tandem encoder` and `tandem decoder`: each runs one replica of a tier."""

import atexit
import os
from typing import Any

import click

from tandem import flags
from tandem.process.lifecycle import TierProcess
from tandem_gateway.multiprocess.placement import Placement


@click.command()
@flags.model_argument
@flags.taking(flags.TIER_COMMANDS["gateway"])
def gateway(**settings: Any) -> None:
    """Run the gateway tier: HTTP and gRPC for clients."""
    placement = Placement.from_environment()
    if settings["api_server_count"] > 1 and not placement:
        from tandem.launcher.gateway_processes import run_gateway_processes

        run_gateway_processes(settings)
        return
    process = _process("gateway", settings)
    process.ignores_second_sigterm = placement is not None
    from tandem_gateway.server import serving
    from tandem_gateway.settings import Settings

    process.run(serving(Settings(**settings), placement))


@click.command()
@flags.model_argument
@flags.taking(flags.TIER_COMMANDS["encoder"])
def encoder(metrics_port: int | None, **settings: Any) -> None:
    """Run the encoder tier: media and the vision tower."""
    process = _process("encoder", settings)
    process.serve_status(settings["host"], metrics_port)
    _prepare_to_compute(settings)
    from tandem_encoder.server import serving
    from tandem_encoder.settings import Settings

    process.run(serving(Settings(**settings)))


@click.command()
@flags.model_argument
@flags.taking(flags.TIER_COMMANDS["decoder"])
def decoder(metrics_port: int | None, **settings: Any) -> None:
    """Run the decoder tier: the KV cache and generation."""
    process = _process("decoder", settings)
    process.serve_status(settings["host"], metrics_port)
    _prepare_to_compute(settings)
    from tandem_decoder.server import serving
    from tandem_decoder.settings import Settings
    from tandem_decoder.worker import ranks

    decoder_settings = Settings(**settings)
    if (place := ranks.RankPlacement.of(decoder_settings)).ranks.rank > 0:
        ranks.follow(decoder_settings, place)
    exit_status = 1
    if place.ranks.size > 1:
        # Skip Python's normal exit. It shuts NCCL down, which can wait forever for a dead rank.
        atexit.register(lambda: os._exit(exit_status))
    process.run(serving(decoder_settings, place))
    exit_status = 0


def _process(tier: str, settings: dict[str, Any]) -> TierProcess:
    """Removes the process flags from `settings`, which leaves the fields of the tier's Settings."""
    return TierProcess(tier, **{flag.key: settings.pop(flag.key) for flag in flags.PROCESS})


def _prepare_to_compute(settings: dict[str, Any]) -> None:
    settings["device"] = flags.device_for(settings["device"], settings["kernels"])
    # Set before torch loads. Otherwise its idle threads spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
