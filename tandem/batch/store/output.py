"""Writes a line to the results file for each caption, and to the errors file for each failure."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from tandem.batch import exact_json
from tandem.batch.job import ADDED_COLUMNS, Job
from tandem.batch.store.append_only_file import AppendOnlyFile
from tandem.batch.store.pending_rows import Task
from tandem.batch.store.resume import JobState
from tandem.batch.store.settings import FORMAT_VERSION, SavedSettings
from tandem.client.results import Answer
from tandem_core.errors import TandemError

_SYNC_EVERY_S = 1.0


class OutputWriter:
    def __init__(self, job: Job) -> None:
        """Locks the results file against other runs. Existing files do not change until `begin`."""
        self._job = job
        self._files = ExitStack()
        self._results = self._files.enter_context(closing(AppendOnlyFile(job.results_file)))
        self.is_new = self._results.is_new
        self._errors: AppendOnlyFile | None = None
        self._synced_at = time.monotonic()

    def begin(self, state: JobState, settings: SavedSettings) -> None:
        self._errors = self._files.enter_context(closing(AppendOnlyFile(self._job.errors_file)))
        # Truncate first, so that a kill here cannot leave old errors beside new settings.
        self._errors.truncate(state.errors_size)
        self._results.truncate(state.results_size)
        if settings != state.saved:
            settings.write(self._job.settings_file)

    def add_caption(self, task: Task, answer: Answer) -> None:
        added: dict[str, object] = {
            self._job.caption_name: answer.text,
            "finish_reason": answer.finish_reason,
            "usage": asdict(answer.usage),
            "timestamps_s": answer.media[0].timestamps_s,
            "timings": dict(answer.timings),
        }
        [media] = answer.media
        reported: dict[str, object] = {"pages": media.pages} if media.pages else {}
        if media.computed_share is not None:
            reported["computed_share"] = media.computed_share
        # A stored job may use these names itself, and its columns must keep their meaning.
        for name, value in (reported | {"warnings": media.warnings}).items():
            is_taken = name in (*task.row.columns, self._job.caption_name)
            added[f"media_{name}" if is_taken else name] = value
        self._results.append(self._line(task, added, is_warned=bool(media.warnings)))

    def add_failure(self, task: Task, error: TandemError) -> None:
        assert self._errors is not None
        added = {"error": {"code": error.code, "message": str(error)}}
        self._errors.append(self._line(task, added))

    def sync_if_due(self) -> None:
        if self._errors and time.monotonic() - self._synced_at >= _SYNC_EVERY_S:
            self._results.sync()
            self._errors.sync()
            self._synced_at = time.monotonic()

    def close(self) -> None:
        with self._files:
            if self.is_new and self._errors is None:  # The job was refused before `begin`.
                self._job.results_file.unlink(missing_ok=True)

    def _line(self, task: Task, added: dict[str, Any], *, is_warned: bool = False) -> bytes:
        stamp: dict[str, object] = {"version": FORMAT_VERSION, "row": task.status.key}
        if is_warned:
            stamp["warned"] = True
        if task.status.revision:
            stamp["revision"] = task.status.revision
        if window := task.window:
            stamp |= {"window": window.index, "windows": window.count}
            added = {"start_s": window.start_s, "end_s": window.end_s, **added}
        reserved = {*ADDED_COLUMNS, self._job.caption_name, *added}
        columns = _rename_reserved(task.row.columns, reserved)
        return exact_json.as_line(columns | added | {"tandem": stamp})


def _rename_reserved(columns: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """Renames a row's columns that the output would overwrite: `usage` becomes `input_usage`."""
    renamed: dict[str, Any] = {}
    for name, value in columns.items():
        new = name
        while new in reserved or new in renamed or (new != name and new in columns):
            new = f"input_{new}"
        renamed[new] = value
    return renamed
