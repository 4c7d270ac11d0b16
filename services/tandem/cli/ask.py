"""`tandem ask`: one answer, streamed to standard output."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tandem import chat_call, launcher, process
from tandem.cli import flags
from tandem.cli.flags import Flag
from tandem.cli.media import as_text, options_by_kind, rereadable
from tandem.cli.serve import local_tiers
from tandem_core.errors import naming
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import MediaReport
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH, Sampling

_ASKING = (
    Flag("server", str, None, "A running gateway's HOST:GRPC_PORT. Without it, tiers are started."),
    flags.MODEL,
    Flag("system", str, None, "A system message."),
    Flag("max-tokens", flags.COUNT, 512, "The longest answer."),
    Flag("temperature", float, 0, "0 is greedy."),
    Flag("seed", flags.SEED, None, "Makes sampling repeatable."),
)
_OWN_SERVER = (*flags.COMPUTE, *flags.MEDIA_LIMITS)

log = logging.getLogger(__name__)


@click.command()
@click.argument("prompt")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flags.taking(_ASKING, flags.MEDIA_OPTIONS, _OWN_SERVER)
def ask(prompt: str, files: tuple[Path, ...], **settings: Any) -> None:
    """Ask about images and videos. Token counts and times go to standard error."""
    process.set_up_logging("tandem", "info")
    completion = pb.Completion(
        model=_model_on_server(settings) if settings["server"] else "",
        sampling=Sampling(**{key: settings[key] for key in ("max_tokens", "temperature", "seed")}),
        max_media_tokens=settings["max_media_tokens"],
        **options_by_kind(settings),
    )
    if settings["system"] is not None:
        completion.messages.add(role="system").parts.add(text=as_text(settings["system"]))
    parts = completion.messages.add(role="user").parts
    with ExitStack() as stack:
        by_digest = {}
        for file in files:
            path = stack.enter_context(rereadable(file))
            with naming(as_text(file)):
                source = chat_call.source_of(path)
            by_digest[source.digest] = path
            parts.add(media=pb.Media(source=source, name=as_text(file)))
        parts.add(text=as_text(prompt))

        address = settings["server"] or stack.enter_context(_own_server(settings))
        is_economical = settings["detail"] == "low" or settings["num_frames"]
        if files and not (is_economical or settings["server"]):
            log.info("Looking at the media. On a CPU, --detail low or --num-frames 4 is quicker")
        with closing(chat_call.chat(address, completion, by_digest)) as responses:
            _show(responses, files)


def _model_on_server(settings: dict[str, Any]) -> str:
    """Refuses flags that a running server could only ignore. Empty means whichever it has."""
    source_of = click.get_current_context().get_parameter_source
    typed = {key for key in settings if source_of(key) is ParameterSource.COMMANDLINE}
    for flag in _OWN_SERVER:
        if flag.key in typed:
            raise click.UsageError(f"--{flag.name} is the server's to set, so not with --server.")
    return as_text(settings["model"]) if "model" in typed else ""


@contextmanager
def _own_server(settings: dict[str, Any]) -> Iterator[str]:
    port, grpc_port = launcher.free_ports(2)
    own = {"host": launcher.LOOPBACK, "port": port, "grpc_port": grpc_port, "log_level": "warning"}
    log.info("Loading %s", settings["model"])
    with local_tiers(settings["model"], settings | own) as tiers:
        yield tiers.grpc_address


def _show(responses: Iterable[pb.ChatResponse], files: tuple[Path, ...]) -> None:
    for response in responses:
        if response.HasField("started"):
            for file, report in zip(files, response.started.media, strict=True):
                click.echo(f"{as_text(file)}: {_as_seen(report)}", err=True)
        elif response.HasField("delta"):
            sys.stdout.write(response.delta.text)
            sys.stdout.flush()
        else:
            click.echo()
            click.echo(_summary(response.finished), err=True)


def _as_seen(report: MediaReport) -> str:
    frames = f"{len(report.timestamps_s)} frames of " if report.timestamps_s else ""
    return f"{frames}{report.width}x{report.height}, {report.tokens} tokens"


def _summary(finished: pb.Finished) -> str:
    usage, timings = finished.usage, finished.timings
    stages = {
        "plan": timings.plan_s,
        "media": timings.media_decode_s,
        "tower": timings.tower_s,
        "queue": timings.queue_s,
        "prefill": timings.prefill_s,
        "decode": timings.decode_s,
        "total": timings.total_s,
    }
    lines = [
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), "
        f"{usage.completion_tokens} generated",
        ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in stages.items() if seconds),
    ]
    if finished.finish_reason == FINISH_REASON_LENGTH:
        lines.append(f"Stopped at {usage.completion_tokens} tokens. For more, raise --max-tokens.")
    return "\n".join(lines)
