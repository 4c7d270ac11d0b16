"""`tandem summarize`: one summary for each recording or camera of a job."""

from pathlib import Path
from typing import Any

import click

from tandem import flags
from tandem.batch.errors import BatchError, printable
from tandem.cli.connect import CONNECTING, client_for
from tandem.cli.media import as_text
from tandem.client.inputs import Options
from tandem.process import lifecycle
from tandem_core.runtime.flags import COUNT, Flag

_FLAGS = (
    Flag("prompt", str, None, "What the summaries should focus on."),
    Flag("max-tokens", COUNT, None, "Each summary's limit. By default 256, or 1/8 of the context."),
    flags.CHAT_TEMPLATE_KWARGS,
)


@click.command()
@click.argument("results", metavar="F.jsonl", type=click.Path(path_type=Path))
@flags.taking(_FLAGS, CONNECTING)
def summarize(**settings: Any) -> None:
    """Summarize each recording or camera of a job, with times.

    F.jsonl is the --output of `tandem watch`, or of `tandem batch --window`. The job may still be
    running. The summaries are printed, and written to F.summary.json for `tandem export`.
    """
    from tandem.summarize import api, report

    lifecycle.set_up_logging("tandem", "info")
    lifecycle.interrupt_on_termination()
    options = Options(
        max_tokens=settings["max_tokens"], chat_template_kwargs=settings["chat_template_kwargs"]
    )
    try:
        path = api.summarize(
            settings["results"],
            client_for(settings),
            lambda source: click.echo(report.as_text(source).rstrip() + "\n"),
            focus=as_text(settings["prompt"] or "").strip() or None,
            options=options,
        )
    except BatchError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"The summaries are in {printable(str(path))}.", err=True)
