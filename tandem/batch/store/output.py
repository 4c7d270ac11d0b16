"""Writes a line to the results file for each caption, and to the errors file for each failure."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any, NamedTuple

from tandem.batch import exact_json
from tandem.batch.inputs.rows import Row
from tandem.batch.inputs.windows import Window
from tandem.batch.job import Job
from tandem.batch.questions.answers import ADDED_COLUMNS, columns_of, warnings_of
from tandem.batch.store.append_only_file import AppendOnlyFile, write_atomically
from tandem.batch.store.resume.state import JobState
from tandem.batch.store.row_status import RowStatus
from tandem.batch.store.settings import FORMAT_VERSION, SavedSettings
from tandem.batch.store.versions import Version
from tandem.client.results import Answer
from tandem_core.errors import TandemError

_SYNC_EVERY_S = 1.0


class Subject(NamedTuple):
    """What a line is about."""

    row: Row
    status: RowStatus
    versions: list[Version]
    window: Window | None
    scene: int | None = None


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
        # A trial run has not read the later rows, and must not erase their places.
        is_partial = self._job.limit and state.pending.removed and self._job.order_file.exists()
        if not is_partial:
            order = state.pending.table.order()
            write_atomically(self._job.order_file, (f"{at}\t{key}\n".encode() for at, key in order))
        for file, is_errors in ((self._errors, True), (self._results, False)):
            offsets = state.earlier.outdated_offsets(is_errors=is_errors)
            if (first := next(offsets, None)) is not None:
                with closing(AppendOnlyFile(self._job.replaced_file)) as replaced:
                    file.move_lines(chain([first], offsets), replaced)

    def add_caption(self, subject: Subject, answers: Mapping[str, Answer]) -> None:
        added = columns_of(answers, taken=subject.row.columns)
        self._results.append(self._line(subject, added, is_warned=bool(warnings_of(answers))))

    def add_still(self, subject: Subject, alerts: Mapping[str, float | None]) -> None:
        added = {"skipped": "still"} | ({"alerts": alerts} if alerts else {})
        self._results.append(self._line(subject, added))

    def add_failure(self, subject: Subject, error: TandemError) -> None:
        assert self._errors is not None
        added = {"error": {"code": error.code, "message": str(error)}}
        self._errors.append(self._line(subject, added))

    def sync_if_due(self) -> None:
        if self._errors and time.monotonic() - self._synced_at >= _SYNC_EVERY_S:
            self._results.sync()
            self._errors.sync()
            self._synced_at = time.monotonic()

    def close(self) -> None:
        with self._files:
            if self.is_new and self._errors is None:  # The job was refused before `begin`.
                self._job.results_file.unlink(missing_ok=True)

    def _line(self, subject: Subject, added: dict[str, Any], *, is_warned: bool = False) -> bytes:
        stamp: dict[str, object] = {"version": FORMAT_VERSION, "row": subject.status.key}
        if is_warned:
            stamp["warned"] = True
        if subject.status.revision:
            stamp["revision"] = subject.status.revision
        if window := subject.window:
            stamp |= {"window": window.index, "windows": window.count}
            added = {"start_s": window.start_s, "end_s": window.end_s, **added}
        if subject.scene is not None:
            stamp["scene"] = subject.scene
        if subject.versions:
            stamp["files"] = subject.versions
        reserved = {*ADDED_COLUMNS, *added}
        job = self._job
        if subject.row.prompt or job.prompt or job.prompt_template or not job.questions.are_given:
            reserved.add(job.caption_name)
        if job.alert:
            reserved.add("alerts")
        if job.skip_still:
            reserved |= {"skipped", *job.ask}
        columns = rename_reserved(subject.row.columns, reserved)
        return exact_json.as_line(columns | added | {"tandem": stamp})


def rename_reserved(columns: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """Renames a row's columns that the output would overwrite: `usage` becomes `input_usage`."""
    renamed: dict[str, Any] = {}
    for name, value in columns.items():
        new = name
        while new in reserved or new in renamed or (new != name and new in columns):
            new = f"input_{new}"
        renamed[new] = value
    return renamed
