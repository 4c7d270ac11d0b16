"""`tandem gateway`, `tandem encoder` and `tandem decoder`: one tier, as a pod runs it."""

import atexit
import os
from typing import Any

import click

from tandem import flags
from tandem.flags import Flag
from tandem.process.lifecycle import TierProcess
from tandem.process.status_server import StatusServer

_PROCESS = (
    *flags.PROCESS,
    Flag("exit-with-stdin", bool, False, "Stop when standard input closes."),
)
_METRICS_PORT = Flag(
    "metrics-port", flags.PORT, None, "An HTTP port for /metrics, /health and /ready."
)


@click.command()
@flags.model_argument
@flags.taking(flags.GATEWAY, (flags.ENCODER_ADDRESS, flags.DECODER_ADDRESS), _PROCESS)
@flags.taking(
    (Flag("tier-metrics", str, None, "Metrics ports' HOST:PORT, to show at /metrics too."),)
)
def gateway(**settings: Any) -> None:
    """Run the gateway tier: HTTP and gRPC for clients."""
    process = _process("gateway", settings)
    from tandem_gateway.server import serving
    from tandem_gateway.settings import Settings

    process.run(serving(Settings(**settings)))


@click.command()
@flags.model_argument
@flags.taking((flags.HOST, Flag("port", flags.PORT, 50052, "The gRPC port.")))
@flags.taking(flags.ENCODER, (_METRICS_PORT,), _PROCESS)
def encoder(metrics_port: int | None, **settings: Any) -> None:
    """Run the encoder tier: media and the vision tower."""
    process = _process("encoder", settings)
    status = _status_server(settings["host"], metrics_port)
    _prepare_to_compute(settings)
    from tandem_encoder.server import serving
    from tandem_encoder.settings import Settings

    process.run(serving(Settings(**settings)), status)


@click.command()
@flags.model_argument
@flags.taking((flags.HOST, Flag("port", flags.PORT, 50053, "The gRPC port.")))
@flags.taking((flags.ENCODER_ADDRESS,), flags.DECODER, (_METRICS_PORT,), _PROCESS)
def decoder(metrics_port: int | None, **settings: Any) -> None:
    """Run the decoder tier: the KV cache and generation."""
    process = _process("decoder", settings)
    status = _status_server(settings["host"], metrics_port)
    _prepare_to_compute(settings)
    from tandem_decoder.server import serving
    from tandem_decoder.settings import Settings
    from tandem_decoder.worker import ranks

    chosen = Settings(**settings)
    if (place := ranks.Place.of(chosen)).ranks.rank > 0:
        ranks.follow(chosen, place)
    exit_status = 1
    if place.ranks.size > 1:
        # Python's own ending takes NCCL down, which can wait for ever for ranks that have gone.
        atexit.register(lambda: os._exit(exit_status))
    process.run(serving(chosen, place), status)
    exit_status = 0


def _process(tier: str, settings: dict[str, Any]) -> TierProcess:
    """Takes its own flags out of `settings`."""
    return TierProcess(tier, **{flag.key: settings.pop(flag.key) for flag in _PROCESS})


def _status_server(host: str, port: int | None) -> StatusServer | None:
    # torchrun gives all ranks the same flags, and only the first serves.
    is_follower = "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"
    return StatusServer(host, port) if port and not is_follower else None


def _prepare_to_compute(settings: dict[str, Any]) -> None:
    settings["device"] = flags.device_for(settings["device"], settings["kernels"])
    # Read when torch loads. Its idle threads would spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
