"""`tandem batch`: captions the files in a folder or a manifest."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
from tandem.batch.files import locations
from tandem.batch.files.storage import PREFETCH_GB
from tandem.batch.inputs import patterns
from tandem.batch.job import SHARD_PLACEHOLDER, Job
from tandem.batch.questions.alerts import THRESHOLD
from tandem.batch.running.backoff import RETRYABLE_ERRORS
from tandem.cli.connect import CONNECTING, client_for
from tandem.cli.media import as_text, options_by_kind
from tandem.process import lifecycle
from tandem_core.errors import StartupError, TandemError
from tandem_core.runtime.flags import AMOUNT, COUNT, SEED, Flag, Repeated

SOME_FAILED, _REFUSED, STOPPED = 1, 2, 3  # Exit statuses.
_POD_INDEX_VARIABLE = "JOB_COMPLETION_INDEX"  # Kubernetes sets it in an Indexed Job.
_LOCAL_OUTAGE_TIMEOUT_S = 10  # Nothing restarts the tiers that this command started.

log = logging.getLogger(__name__)


class _GivenShard(NamedTuple):
    index_and_count: tuple[int, int]
    is_index_from_pod: bool


# click shows the name of a flag's parser in --help, and reports its ValueError as a usage error.
def shard(value: str) -> _GivenShard:
    given_index, _, count = value.rpartition("/")
    index = given_index or os.environ.get(_POD_INDEX_VARIABLE, "")
    if not (index.isdecimal() and count.isdecimal()):
        raise ValueError(f"not I/N, such as 0/8, or N where {_POD_INDEX_VARIABLE} is set")
    return _GivenShard((int(index), int(count)), is_index_from_pod=not given_index)


def json_or_file(value: str) -> Any:
    try:
        return json.loads(value if value.lstrip().startswith("{") else Path(value).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"neither JSON nor a file of it: {error}") from None


def path_or_url(value: str) -> locations.Location:
    return locations.parse(value)


_PATH = click.Path(path_type=Path)
JOB_FLAGS = (
    Flag("output", _PATH, None, "The .jsonl file to append captions to. Required."),
    Flag("prompt", Repeated(), (), "The prompt for rows that do not have their own."),
    Flag("prompt-template", str, None, "A prompt in which {name} is filled in from that column."),
    Flag("ask", Repeated(), (), "NAME=PROMPT puts an answer in the column NAME. Repeat it."),
    Flag("alert", Repeated(), (), "NAME=QUESTION puts the probability of yes in alerts.NAME."),
    Flag("alert-threshold", float, THRESHOLD, "The probability from which an alert is raised."),
    Flag("options-from-columns", bool, False, "Take options such as num_frames from each row."),
    Flag("system", str, None, "A system message."),
    Flag("column", str, None, "The column with the files, or several as A,B. Detected by default."),
    Flag("prompt-column", str, None, "The column with prompts, if not `prompt`. '' for none."),
    Flag(
        "media-root", path_or_url, None, "The base of relative paths. By default, INPUT's folder."
    ),
    Flag("caption-column", str, None, "The output column for the caption, if not `caption`."),
    Flag("window", AMOUNT, None, "Split videos into windows of this many seconds each."),
    Flag("overlap", float, 0, "Seconds by which each window overlaps the next."),
    Flag("skip-still", bool, False, "Send no request for a window in which nothing changes."),
    Flag("shard", shard, None, "I/N runs shard I of N, from 0. In an Indexed Job, N is enough."),
    Flag("limit", COUNT, None, "Take only the first rows of INPUT, for a trial run."),
    Flag("min-age", float, None, "Leave files that changed within this many seconds for later."),
    Flag("concurrency", COUNT, defaults.CONCURRENCY, "Maximum requests in flight."),
    Flag("timeout", AMOUNT, defaults.TIMEOUT_S, "Seconds allowed for each request."),
    Flag("outage-timeout", float, defaults.OUTAGE_TIMEOUT_S, "Seconds to wait in an outage."),
    Flag("prefetch-gb", AMOUNT, PREFETCH_GB, "Disk space in TMPDIR for files fetched ahead."),
    Flag("retry-failed", bool, False, "Retry the rows in the errors file."),
    Flag("skip-done", _PATH, None, "Skip the rows that this output of another tool has captioned."),
    Flag("dry-run", bool, False, "Only list missing files and count tokens. Writes nothing."),
)
REQUEST_FLAGS = (
    Flag("max-tokens", COUNT, defaults.MAX_TOKENS, "Token limit, including reasoning."),
    Flag("temperature", float, 0, "Sampling temperature. 0 is greedy."),
    Flag("top-p", float, None, "Sample from the top tokens with this total probability."),
    Flag("top-k", int, None, "Sample from this many of the top tokens."),
    Flag("repetition-penalty", float, None, "Values above 1 discourage repeated tokens."),
    Flag("seed", SEED, None, "Makes sampling repeatable."),
    Flag("response-format", json_or_file, None, "OpenAI's response_format, for JSON output."),
    flags.CHAT_TEMPLATE_KWARGS,
    *flags.MEDIA_OPTIONS,
)


@click.command()
@click.argument("source", metavar="INPUT", nargs=-1, required=True)
@flags.taking(JOB_FLAGS, REQUEST_FLAGS, CONNECTING)
def batch(**settings: Any) -> None:
    """Caption INPUT. Run it again to resume.

    INPUT is a folder, a media file, a manifest (JSONL, JSON, CSV or Parquet), a WebDataset tar, a
    pattern such as 'shard-{000..009}.tar', or - for standard input. It may be a URL.

    Exits with 0 if every row has its caption, 1 if some failed, 2 if the job was refused, and 3
    if it stopped before its end and should be run again.
    """
    if settings["output"] is None:
        raise click.UsageError("Missing option '--output'.")
    lifecycle.set_up_logging("tandem", "info")
    lifecycle.interrupt_on_termination()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with exiting_on_errors():
        job, connection = job_of(settings), client_for(settings)
        if settings["dry_run"]:
            succeeded = dry_run(job, connection, lambda line: click.echo(printable(line)))
        else:
            with logging_redirect_tqdm():
                succeeded = not run_job(job, connection, is_shown=True).failed
    sys.exit(0 if succeeded else SOME_FAILED)


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    try:
        yield
    except (BatchError, StartupError, TandemError) as error:
        with suppress(OSError):  # The log may be on the disk that is full.
            click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(STOPPED if isinstance(error, (BatchStopped, *RETRYABLE_ERRORS)) else _REFUSED)
    except click.UsageError:
        raise
    except Exception:  # Python would exit with 1, which here means that the job finished.
        log.exception("The job has stopped at an unexpected error")
        sys.exit(STOPPED)


def by_name(flag: str, values: Sequence[str]) -> dict[str, str]:
    prompts: dict[str, str] = {}
    for value in map(as_text, values):
        name, equals, prompt = value.partition("=")
        if not equals:
            raise click.UsageError(f"--{flag} {value!r} has no name. Write NAME=PROMPT.")
        if name.strip() in prompts:
            raise click.UsageError(f"--{flag} has the name {name.strip()!r} twice.")
        prompts[name.strip()] = prompt
    return prompts


def job_of(settings: dict[str, Any]) -> Job:
    options_by_kind(settings)  # Refuses a bad media option before a model loads.
    given: dict[str, Any] = {field.name: settings.get(field.name) for field in fields(Job)}
    given["source"] = path_or_url(patterns.join(settings["source"]))
    given["options"] = {flag.key: settings[flag.key] for flag in REQUEST_FLAGS}
    if len(settings["prompt"]) > 1:
        log.warning("Only the last --prompt is used. For several questions, use --ask NAME=PROMPT")
    given["prompt"] = settings["prompt"][-1] if settings["prompt"] else None
    given |= {name: by_name(name, settings[name]) for name in ("ask", "alert")}
    for name in ("prompt", "prompt_template", "system"):
        if given[name]:
            given[name] = as_text(given[name])
    output: Path = settings["output"]
    part: _GivenShard | None = settings["shard"]
    given["shard"] = part.index_and_count if part else None
    # All pods of an Indexed Job get the same flags, but each needs its own output file.
    if part and part.is_index_from_pod and SHARD_PLACEHOLDER not in str(output):
        given["output"] = output.parent / f"{output.stem}.{SHARD_PLACEHOLDER}{output.suffix}"
    given["store_outage_timeout"] = settings["outage_timeout"]
    if not settings["server"]:
        given["outage_timeout"] = min(settings["outage_timeout"], _LOCAL_OUTAGE_TIMEOUT_S)
    return Job(**given)
