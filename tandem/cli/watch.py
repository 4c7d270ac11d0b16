"""`tandem watch`: captions cameras, growing files and folders as their video arrives."""

import logging
import math
import os
import re
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tandem import flags
from tandem.cli.batch import JOB_FLAGS, REQUEST_FLAGS, SOME_FAILED, exiting_on_errors, job_of
from tandem.cli.connect import CONNECTING, client_for, is_on_command_line
from tandem.process import lifecycle
from tandem_core.runtime.flags import AMOUNT, Flag

_OF_BATCH = {flag.name: flag for flag in JOB_FLAGS}
_FLAGS = (
    _OF_BATCH["output"],
    replace(_OF_BATCH["prompt"], help="The prompt for each window's caption."),
    *(_OF_BATCH[name] for name in ("ask", "alert", "alert-threshold", "system", "caption-column")),
    replace(_OF_BATCH["window"], default=10, help="Seconds of video for each line."),
    *(_OF_BATCH[name] for name in ("overlap", "skip-still")),
    Flag("webhook", str, None, "A URL that gets JSON when an alert begins and when it ends."),
    Flag("keep-clips", click.Path(path_type=Path), None, "A folder for windows with an alert."),
    Flag("no-thumbnails", bool, False, "Do not keep a small JPEG of each answered live window."),
    Flag("max-lag", AMOUNT, 60, "Skip a live window that has waited this many seconds."),
    Flag("duration", AMOUNT, None, "Stop after this many seconds."),
    _OF_BATCH["concurrency"],
    replace(_OF_BATCH["timeout"], default=120),
    replace(_OF_BATCH["outage-timeout"], default=math.inf, help="Seconds to wait for --server."),
    *(flag for flag in REQUEST_FLAGS if flag.key not in ("start_s", "end_s", "pages")),
)

log = logging.getLogger(__name__)


class _Sources(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        """A path or a password can have spaces, so only those before a URL divide sources."""
        return [source for source in re.split(r"\s*\n\s*|\s+(?=\w+://)", rv.strip()) if source]


@click.command()
@click.argument(
    "sources",
    metavar="SOURCE...",
    type=_Sources(),
    nargs=-1,
    required=True,
    envvar="TANDEM_SOURCES",
)
@flags.taking(_FLAGS, CONNECTING)
def watch(**given: Any) -> None:
    """Caption each SOURCE as its video arrives. Run it again to go on.

    A SOURCE is the URL of an RTSP, HLS or MJPEG stream, a file that may still grow, or a folder
    that a recorder fills. `ps` shows a password in it, so you can instead put the sources in
    TANDEM_SOURCES, one on each line.

    Exits with 0 after Ctrl-C, --duration or the end of all sources, or with 1 if some windows
    failed. Exits with 2 if the command was refused, and 3 if it stopped at an error.
    """
    from tandem.watch.job import Watch
    from tandem.watch.run import run_watch
    from tandem.watch.sources.follow import source_of

    if given["output"] is None:
        raise click.UsageError("Missing option '--output'.")
    lifecycle.set_up_logging("tandem", "info")
    lifecycle.interrupt_on_termination()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Lines name a file by its absolute path, so the job's media root is the root of the disk.
    unused = {flag.key: flag.default for flag in (*JOB_FLAGS, *REQUEST_FLAGS)}
    settings = unused | given | {"source": [os.sep], "output": given["output"].absolute()}
    with exiting_on_errors():
        arguments = Watch(
            job=job_of(settings),
            sources=tuple(map(source_of, given["sources"])),
            webhook=given["webhook"],
            keep_clips=given["keep_clips"],
            has_thumbnails=not given["no_thumbnails"],
            max_lag=given["max_lag"],
            duration=given["duration"],
        )
        if is_on_command_line("max_lag") and all(s.kind != "url" for s in arguments.sources):
            log.warning("--max-lag has no effect, because no window of a file is skipped")
        counts = run_watch(arguments, client_for(settings))
    sys.exit(SOME_FAILED if counts["failed"] else 0)
