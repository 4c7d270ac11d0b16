"""Where a job stands, from its input and from what earlier runs left. It writes nothing."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.inputs.rows import read_rows
from tandem.batch.job import Job
from tandem.batch.store.pending_rows import PendingRows
from tandem.batch.store.row_status import RowStatus, read_lines
from tandem.batch.store.settings import SavedSettings, refuse_changes, settings_of
from tandem.client.results import ModelInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class JobState:
    job: Job
    backlog: PendingRows
    settings: dict[str, Any]
    binding: SavedSettings | None  # Until there is a caption, nothing binds.
    results_size: int  # The bytes of each file to keep.
    errors_size: int

    def recorded_with(self, model: ModelInfo) -> SavedSettings:
        if self.binding:
            refuse_changes(self.binding.model_changes(model), self.job)
        root, relative_root = str(self.job.root.resolve()), self.job.relative_root
        return SavedSettings(self.settings, root, relative_root, model.name, model.fingerprint)


@contextmanager
def planned(job: Job, *, is_new: bool) -> Iterator[JobState]:
    """`is_new` says that there was no results file, so that errors beside it are left over."""
    if job.idle_flags:
        log.warning("Without a --temperature above 0, no effect: %s", ", ".join(job.idle_flags))
    column, rows = read_rows(job.source, job.column, job.prompt_name)
    settings, recorded = settings_of(job, column), SavedSettings.read(job.settings_file)
    changes = recorded.changes(settings, job) if recorded else []
    pasts: dict[str, RowStatus] = {}
    results_size = read_lines(job.results_file, pasts)
    if recorded is None and not is_new and job.results_file.stat().st_size:
        # --skip-done matches whole rows, so it would find none among windows.
        is_windowed = any(past.is_windowed for past in pasts.values())
        way_on = "begin again" if is_windowed else "give the results to --skip-done"
        raise BatchError(
            f"{job.results_file} exists, but not {job.settings_file}, which would say how it was "
            f"made. Put that back, or choose another --output and {way_on}."
        )
    binding = recorded if pasts else None
    if binding:
        refuse_changes(changes, job)

    if job.retry_failed or is_new or changes:
        # A row with no line is a row to do, so emptying the file is all that a retry takes.
        read_lines(job.errors_file, {})  # Only to refuse a file that is not ours.
        errors_size = 0
    else:
        errors_size = read_lines(job.errors_file, pasts)
    with closing(PendingRows(job)) as backlog:
        backlog.fill(column, rows, pasts)
        yield JobState(job, backlog, settings, binding, results_size, errors_size)
