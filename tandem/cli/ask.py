"""`tandem ask`: streams one answer to standard output."""

import logging
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from tandem import Answer, Media, MediaReport, Message, Stream, flags
from tandem.cli.connect import CONNECTING, client_for
from tandem.cli.media import as_text, describe_pages, options_by_kind, rereadable
from tandem.client.thinking import why_only_thinking
from tandem.process import lifecycle
from tandem_core.runtime.flags import COUNT, SEED, Flag

_SYSTEM = Flag("system", str, None, "A system message.")
_SAMPLING = (
    Flag("max-tokens", COUNT, 512, "The most tokens to generate, reasoning included."),
    Flag("temperature", float, 0, "0 is greedy."),
    Flag("seed", SEED, None, "Makes sampling repeatable."),
    flags.CHAT_TEMPLATE_KWARGS,
)
_STAGES = {
    "plan": "plan_s",
    "media": "media_decode_s",
    "tower": "tower_s",
    "queue": "queue_s",
    "prefill": "prefill_s",
    "decode": "decode_s",
    "total": "total_s",
}

log = logging.getLogger(__name__)


@click.command()
@click.argument("prompt")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@flags.taking((_SYSTEM,), _SAMPLING, flags.MEDIA_OPTIONS, CONNECTING)
def ask(prompt: str, files: tuple[Path, ...], **settings: Any) -> None:
    """Ask about images, videos and PDFs. Reasoning, token counts and times go to standard error."""
    lifecycle.set_up_logging("tandem", "info")
    options_by_kind(settings)  # Rejects a bad option before the model loads.
    options = {flag.key: settings[flag.key] for flag in (*_SAMPLING, *flags.MEDIA_OPTIONS)}
    messages = [Message("user", as_text(prompt))]
    if settings["system"] is not None:
        messages.insert(0, Message("system", as_text(settings["system"])))
    with ExitStack() as stack:
        media = [Media(stack.enter_context(rereadable(file)), name=as_text(file)) for file in files]
        client = stack.enter_context(client_for(settings))
        is_reduced = settings["detail"] == "low" or settings["num_frames"]
        if files and not (is_reduced or settings["server"]):
            log.info("Looking at the media. On a CPU, --detail low or --num-frames 4 is quicker")
        _print_stream(stack.enter_context(client.stream(messages, *media, **options)), files)


def _print_stream(stream: Stream, files: tuple[Path, ...]) -> None:
    is_thinking = False
    for index, delta in enumerate(stream):
        if index == 0:
            for file, report in zip(files, stream.media, strict=True):
                click.echo(f"{as_text(file)}: {_describe_media(report)}", err=True)
                for warning in report.warnings:
                    click.echo(f"{as_text(file)}: Warning: {warning}", err=True)
        if delta.reasoning_content:
            prefix = "" if is_thinking else "Thinking: "
            click.echo(prefix + delta.reasoning_content, nl=False, err=True)
            is_thinking = True
        if is_thinking and (delta.text or delta.finish_reason):
            click.echo("\n", err=True)
            is_thinking = False
        sys.stdout.write(delta.text)
        sys.stdout.flush()
    click.echo()
    click.echo(_summary(stream.answer), err=True)


def _describe_media(report: MediaReport) -> str:
    frames = f"{len(report.timestamps_s)} frames of " if report.timestamps_s else ""
    if report.pages:
        frames = f"{describe_pages(report.pages, report.page_count)}, the first at "
    share = "" if report.computed_share is None else f", {report.computed_share:.0%} computed"
    return f"{frames}{report.width}x{report.height}, {report.tokens} tokens{share}"


def _summary(answer: Answer) -> str:
    usage, timings = answer.usage, answer.timings
    thinking = f" ({usage.reasoning_tokens} thinking)" if usage.reasoning_tokens else ""
    lines = [
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached), "
        f"{usage.completion_tokens} generated{thinking}",
        ", ".join(
            f"{stage} {timings[key]:.2f} s" for stage, key in _STAGES.items() if timings[key]
        ),
    ]
    if reason := why_only_thinking(answer):
        lines.append(reason)
    elif answer.finish_reason == "length":
        lines.append(f"Stopped at {usage.completion_tokens} tokens. For more, raise --max-tokens.")
    return "\n".join(lines)
