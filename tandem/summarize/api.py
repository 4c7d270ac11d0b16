"""Summarizes each source of a job, and writes the summaries beside it."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import groupby
from pathlib import Path
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.store.append_only_file import write_atomically
from tandem.batch.store.resume.file_checks import in_threads
from tandem.batch.store.settings import FORMAT_VERSION
from tandem.client.inputs import Options
from tandem.client.synchronous import Client
from tandem.export.entries import read_entries
from tandem.export.lines import CurrentLines, current_lines
from tandem.summarize.levels import Levels
from tandem.summarize.recording import Recording, recording_of
from tandem.summarize.report import as_json

_MAX_TOKENS = 256
_SUMMARIES_IN_CONTEXT = 8  # By default, at least about this many can be summarized at once.

log = logging.getLogger(__name__)


def summarize(
    results: Path,
    connection: AbstractContextManager[Client],
    on_source: Callable[[dict[str, Any]], None],
    *,
    focus: str | None = None,
    options: Options | None = None,
) -> Path:
    """Returns the new file. It checks the job first, because connecting may load a model."""
    with current_lines([results]) as lines:
        if not lines.count:
            raise BatchError(f"{results} has no lines yet.")
        if not lines.has_windows:
            raise BatchError(
                f"{results} has no windows: each file has one caption, and so there is nothing to "
                "join. To read the captions, use `tandem export`. For summaries with times, run "
                "`tandem batch` with --window."
            )
        sources: list[dict[str, Any]] = []
        left_out: Counter[str] = Counter()
        with connection as client:
            model = client.describe()
            context = model.max_model_len
            given = Options(temperature=0) | (options or {})
            default = min(_MAX_TOKENS, context // _SUMMARIES_IN_CONTEXT)
            given["max_tokens"] = given.get("max_tokens") or default

            def summarize_one(recording: Recording) -> dict[str, Any]:
                levels = Levels(client, context, focus, given)
                whole, sections = (
                    levels.summarize(recording.notes) if recording.notes else (None, [])
                )
                return as_json(recording, whole, sections, levels.counts)

            for source in in_threads(summarize_one, _recordings(lines, left_out)):
                sources.append(source)
                on_source(source)
        left_out["Rows that the job has not finished"] = lines.unfinished_rows
    warnings = [f"{label}: {count:,}." for label, count in left_out.items() if count]
    for warning in warnings:
        log.warning("%s", warning)
    stored = {"version": FORMAT_VERSION, "model": model.name, "prompt": focus}
    stored |= {"sources": sources, "warnings": warnings}
    path = results.with_suffix(".summary.json")
    write_atomically(path, [json.dumps(stored, indent=1).encode(), b"\n"])
    return path


def _recordings(lines: CurrentLines, left_out: Counter[str]) -> Iterator[Recording]:
    for _, entries in groupby(read_entries(lines), key=lambda entry: entry.series):
        if recording := recording_of(entries, lines.threshold):
            yield recording
        else:
            left_out["Rows with no summary, because they are images or failed as a whole"] += 1
