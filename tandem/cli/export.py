"""`tandem export`: writes a job's results in another format."""

import os
from pathlib import Path

import click

from tandem.batch.errors import BatchError, printable
from tandem.export.options import THUMBNAILS
from tandem.process import lifecycle


@click.command()
@click.argument("results", metavar="F.jsonl...", nargs=-1, type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--source", metavar="NAME", help="For subtitles: the recording or camera to write.")
@click.option(
    "--thumbnails",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"For HTML: the most thumbnails to put in the page.  [default: {THUMBNAILS}]",
)
def export(
    results: tuple[Path, ...], out: Path, source: str | None, thumbnails: int | None
) -> None:
    """Write a job's results as a table, as subtitles or as a web page.

    OUT ends in .parquet, .csv, .jsonl, .srt, .vtt or .html.

    F.jsonl is the job's --output. Give one for each shard. The rows are in the input's order, and
    a failed row has an `error`. The job may still be running.
    """
    from tandem.export import api

    if not results:
        raise click.UsageError("Give the job's results, and then the file to write.")
    # Arrow's own allocator keeps about 45 MB more, and is no quicker here.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    lifecycle.set_up_logging("tandem", "info")
    lifecycle.interrupt_on_termination()
    try:
        report = api.export(results, out, source=source, thumbnails=thumbnails)
    except BatchError as error:
        raise click.ClickException(str(error)) from error
    is_part = out.suffix.lower() in api.SUBTITLES
    counted = "Wrote {}. Lines in the job" if is_part else "Lines written to {}"
    summary = [f"{counted.format(printable(str(out)))}: {report.lines:,}."]
    if report.failed:
        where = " (see the column `error`)" if out.suffix.lower() in api.TABLES else ""
        summary.append(f"Of these, failed: {report.failed:,}{where}.")
    if report.unfinished_rows:
        skipped = ", or were skipped by --skip-done" if report.has_skipped_rows else ""
        summary.append(f"Rows that are not done{skipped}: {report.unfinished_rows:,}.")
    click.echo(" ".join(summary), err=True)
