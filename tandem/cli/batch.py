"""`tandem batch`: captions a folder or a manifest, and resumes."""

import json
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import click
from tqdm.contrib.logging import logging_redirect_tqdm

from tandem import flags
from tandem.batch import job as defaults
from tandem.batch.api import run_job
from tandem.batch.dry_run import dry_run
from tandem.batch.errors import BatchError, BatchStopped, printable
from tandem.batch.job import SHARD_PLACEHOLDER, Job
from tandem.batch.running.backoff import RETRYABLE_ERRORS
from tandem.cli.connect import CONNECTING, client_for
from tandem.cli.media import as_text, options_by_kind
from tandem.flags import Flag
from tandem.process import lifecycle
from tandem_core.errors import StartupError, TandemError

_SOME_FAILED, _REFUSED, _STOPPED = 1, 2, 3
_POD_INDEX = "JOB_COMPLETION_INDEX"
_OWN_TIERS_OUTAGE_S = 10  # Nothing restarts the tiers that this command started.

log = logging.getLogger(__name__)


class _GivenShard(NamedTuple):
    part: tuple[int, int]
    is_count_alone: bool


class _Shard(click.ParamType[Any]):
    name = "i/n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        given_index, _, count = value.rpartition("/")
        index = given_index or os.environ.get(_POD_INDEX, "")
        if not (index.isdecimal() and count.isdecimal()):
            self.fail(f"not I/N, such as 0/8, or N where {_POD_INDEX} is set", param, ctx)
        return _GivenShard((int(index), int(count)), is_count_alone=not given_index)


class _ResponseFormat(click.ParamType[Any]):
    name = "json|file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(value if value.lstrip().startswith("{") else Path(value).read_bytes())
        except (OSError, ValueError) as error:
            self.fail(f"neither JSON nor a file of it: {error}", param, ctx)


_PATH = click.Path(path_type=Path)
_JOB = (
    Flag("output", _PATH, None, "The .jsonl file that captions are added to. Required."),
    Flag("prompt", str, None, "The question, for rows with no prompt of their own."),
    Flag("system", str, None, "A system message."),
    Flag("column", str, None, "The column that names the files. By default, the obvious one."),
    Flag("prompt-column", str, None, "The rows' own prompts, if not `prompt`. Empty for none."),
    Flag("media-root", _PATH, None, "Where relative paths start. By default, INPUT's folder."),
    Flag("caption-column", str, None, "The caption's column, in place of `caption`."),
    Flag("window", flags.AMOUNT, None, "Caption each stretch of this many seconds."),
    Flag("overlap", float, 0, "Seconds that each window shares with the next."),
    Flag("shard", _Shard(), None, "Do part I of N, from 0. In an Indexed Job, N is enough."),
    Flag("concurrency", flags.COUNT, defaults.CONCURRENCY, "The most requests under way."),
    Flag("timeout", flags.AMOUNT, defaults.TIMEOUT_S, "Seconds for one attempt at one caption."),
    Flag("outage-timeout", float, defaults.OUTAGE_TIMEOUT_S, "Seconds to wait for the server."),
    Flag("retry-failed", bool, False, "Try the rows in the errors file again."),
    Flag("skip-done", _PATH, None, "Another tool's output, whose rows are left out."),
    Flag("dry-run", bool, False, "List missing files and count tokens, writing nothing."),
)
_OPTIONS = (
    Flag("max-tokens", flags.COUNT, defaults.MAX_TOKENS, "The longest caption, with reasoning."),
    Flag("temperature", float, 0, "0 is greedy."),
    Flag("top-p", float, None, "Sample from the likeliest tokens that add up to this."),
    Flag("top-k", int, None, "Sample from this many of the likeliest tokens."),
    Flag("repetition-penalty", float, None, "Above 1 discourages repeats."),
    Flag("seed", flags.SEED, None, "Makes sampling repeatable."),
    Flag("response-format", _ResponseFormat(), None, "OpenAI's field, for captions in JSON."),
    flags.CHAT_TEMPLATE_KWARGS,
    *flags.MEDIA_OPTIONS,
)


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@flags.taking(_JOB, _OPTIONS, CONNECTING)
def batch(**settings: Any) -> None:
    """Caption INPUT, a folder or a JSONL or CSV manifest. Run it again to resume.

    Exits with 0 if every row has its caption, 1 if some failed, 2 if the job was refused, and 3
    if it stopped before its end and should be run again.
    """
    if settings["output"] is None:
        raise click.UsageError("Missing option '--output'.")
    lifecycle.set_up_logging("tandem", "info")
    lifecycle.interrupt_on_termination()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        job, connection = _job(settings), client_for(settings)
        if settings["dry_run"]:
            is_well = dry_run(job, connection, lambda line: click.echo(printable(line)))
        else:
            with logging_redirect_tqdm():
                is_well = not run_job(job, connection, is_shown=True).failed
    except (BatchError, StartupError, TandemError) as error:
        with suppress(OSError):  # The log may be on the disk that is full.
            click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(_STOPPED if isinstance(error, (BatchStopped, *RETRYABLE_ERRORS)) else _REFUSED)
    except click.UsageError:
        raise
    except Exception:  # Python would exit with 1, which says that the job is finished.
        log.exception("The job has stopped at an unexpected error")
        sys.exit(_STOPPED)
    sys.exit(0 if is_well else _SOME_FAILED)


def _job(settings: dict[str, Any]) -> Job:
    options_by_kind(settings)  # So that a bad option is refused before a model loads.
    given: dict[str, Any] = {field.name: settings.get(field.name) for field in fields(Job)}
    given["options"] = {flag.key: settings[flag.key] for flag in _OPTIONS}
    for text in ("prompt", "system"):
        given[text] = settings[text] and as_text(settings[text])
    output: Path = settings["output"]
    shard: _GivenShard | None = settings["shard"]
    given["shard"] = shard and shard.part
    # Every pod of an Indexed Job is given the same flags.
    if shard and shard.is_count_alone and SHARD_PLACEHOLDER not in str(output):
        given["output"] = output.parent / f"{output.stem}.{SHARD_PLACEHOLDER}{output.suffix}"
    if not settings["server"]:
        given["outage_timeout"] = min(settings["outage_timeout"], _OWN_TIERS_OUTAGE_S)
    return Job(**given)
