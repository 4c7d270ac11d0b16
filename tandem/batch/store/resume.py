"""Compares a job's input with the files of earlier runs, to find what is left to do."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.files.locations import waiting_for_outages
from tandem.batch.files.storage import Storage
from tandem.batch.inputs.rows import read_rows
from tandem.batch.job import Job
from tandem.batch.store.database import temporary_database
from tandem.batch.store.earlier_lines import EarlierLines
from tandem.batch.store.pending_rows import PendingRows
from tandem.batch.store.settings import SavedSettings, changed_settings_error, settings_of
from tandem.client.results import ModelInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class JobState:
    job: Job
    storage: Storage
    earlier: EarlierLines
    pending: PendingRows
    settings: dict[str, Any]
    saved: SavedSettings | None  # None if there is no caption yet. Then any setting may change.
    results_size: int  # The number of bytes to keep in each file.
    errors_size: int

    def settings_to_save(self, model: ModelInfo) -> SavedSettings:
        """Raises if another model wrote the earlier captions."""
        if (saved := self.saved) and model.fingerprint != saved.fingerprint:
            old, new = f"{saved.model} ({saved.fingerprint})", f"{model.name} ({model.fingerprint})"
            raise changed_settings_error([f"the model was {old} and is now {new}"], self.job)
        root, relative_root = self.job.root_name, self.job.relative_root
        return SavedSettings(self.settings, root, relative_root, model.name, model.fingerprint)


@contextmanager
def load_state(job: Job, *, is_new: bool) -> Iterator[JobState]:
    """Changes no file. `is_new` means that there was no results file, so old errors are dropped."""
    _warn_of_unused_sampling_flags(job)
    timeout_s = job.store_outage_timeout
    with (
        waiting_for_outages(timeout_s),
        temporary_database() as database,
        closing(
            Storage(job.root, prefetch_gb=job.prefetch_gb, outage_timeout=timeout_s)
        ) as storage,
    ):
        yield _load(job, database, storage, is_new)


def _load(job: Job, database: sqlite3.Connection, storage: Storage, is_new: bool) -> JobState:
    column, rows = read_rows(Path(str(job.source)), job.column, job.prompt_name)
    settings = settings_of(job, column)
    saved = SavedSettings.read(job.settings_file)
    changes = saved.changes(settings, job) if saved else []
    earlier = EarlierLines(database, job)
    results_size = earlier.read(is_errors=False)
    if saved is None and not is_new and job.results_file.stat().st_size:
        # --skip-done matches whole rows, so it cannot resume a job with windows.
        is_windowed = earlier.exist(with_windows=True)
        remedy = "begin again" if is_windowed else "give the results to --skip-done"
        raise BatchError(
            f"{job.results_file} exists, but not {job.settings_file}, which would say how it was "
            f"made. Put that back, or choose another --output and {remedy}."
        )
    if not earlier.exist():
        saved = None
    elif changes:
        raise changed_settings_error(changes, job)

    errors_size = earlier.read(is_errors=True)  # Raises if another tool wrote the file.
    if job.retry_failed or is_new or changes:
        # A row without a line is pending, so emptying the errors file retries its rows.
        earlier.forget_errors()
        errors_size = 0
    pending = PendingRows(job, database, earlier, storage)
    pending.fill(column, rows)
    return JobState(job, storage, earlier, pending, settings, saved, results_size, errors_size)


def _warn_of_unused_sampling_flags(job: Job) -> None:
    given = [name for name in ("top_p", "top_k", "seed") if job.options.get(name) is not None]
    if given and job.options.get("temperature") == 0:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        log.warning("Without a --temperature above 0, no effect: %s", flags)
