"""A job's results and errors, as lines of the stored format."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, Self

from tandem.batch import exact_json
from tandem.batch.job import ADDED_COLUMNS, Job
from tandem.batch.running.calls import Task
from tandem.batch.store.append_only_file import AppendOnlyFile
from tandem.batch.store.resume import JobState
from tandem.batch.store.settings import FORMAT_VERSION, SavedSettings
from tandem.client.results import Answer
from tandem_core.errors import TandemError

_SYNC_EVERY_S = 1.0


class OutputWriter:
    def __init__(self, job: Job) -> None:
        """Takes the lock, and changes nothing until `begin`."""
        self._job = job
        self._open = ExitStack()
        self._results = self._open.enter_context(closing(AppendOnlyFile(job.results_file)))
        self._errors: AppendOnlyFile | None = None
        self._synced_at = time.monotonic()

    @property
    def is_new(self) -> bool:
        return self._results.is_new

    def begin(self, plan: JobState, recorded: SavedSettings) -> None:
        self._errors = self._open.enter_context(closing(AppendOnlyFile(self._job.errors_file)))
        # Errors go first: a kill just after must not leave old ones beside new settings.
        self._errors.keep(plan.errors_size)
        self._results.keep(plan.results_size)
        if recorded != plan.binding:
            recorded.write(self._job.settings_file)

    def add_caption(self, task: Task, answer: Answer) -> None:
        added = {
            self._job.caption_name: answer.text,
            "finish_reason": answer.finish_reason,
            "usage": asdict(answer.usage),
            "timestamps_s": answer.media[0].timestamps_s,
            "timings": dict(answer.timings),
        }
        self._results.append(self._line(task, added))

    def add_failure(self, task: Task, error: TandemError) -> None:
        assert self._errors is not None
        added = {"error": {"code": error.code, "message": str(error)}}
        self._errors.append(self._line(task, added))

    def sync_if_due(self) -> None:
        if self._errors and time.monotonic() - self._synced_at >= _SYNC_EVERY_S:
            self._results.sync()
            self._errors.sync()
            self._synced_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._open:
            if self.is_new and self._errors is None:  # The job was refused.
                self._job.results_file.unlink(missing_ok=True)

    def _line(self, task: Task, added: dict[str, Any]) -> bytes:
        stamp: dict[str, object] = {"version": FORMAT_VERSION, "row": task.past.key}
        if window := task.window:
            stamp |= {"window": window.index, "windows": window.count}
            added = {"start_s": window.start_s, "end_s": window.end_s, **added}
        taken = {*ADDED_COLUMNS, self._job.caption_name, *added}
        return exact_json.as_line(_making_room(task.row.columns, taken) | added | {"tandem": stamp})


def _making_room(columns: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    """A row's own `usage`, say, is kept as `input_usage`."""
    kept: dict[str, Any] = {}
    for name, value in columns.items():
        free = name
        while free in taken or free in kept or (free != name and free in columns):
            free = f"input_{free}"
        kept[free] = value
    return kept
