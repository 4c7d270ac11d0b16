"""Loads all that a run starts from: its input, the earlier lines and the saved settings."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from tandem.batch.errors import BatchError
from tandem.batch.files.locations import waiting_for_outages
from tandem.batch.files.storage import Storage
from tandem.batch.inputs.layouts import FILES
from tandem.batch.inputs.rows import Begun, read_input
from tandem.batch.job import Job
from tandem.batch.store.resume.database import temporary_database
from tandem.batch.store.resume.earlier_lines import EarlierLines
from tandem.batch.store.resume.pending_rows import PendingRows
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
    input_layout: str | None

    def settings_to_save(self, model: ModelInfo) -> SavedSettings:
        """Raises if another model wrote the earlier captions."""
        if (saved := self.saved) and model.fingerprint != saved.fingerprint:
            old, new = f"{saved.model} ({saved.fingerprint})", f"{model.name} ({model.fingerprint})"
            raise changed_settings_error([f"the model was {old} and is now {new}"], self.job)
        root, relative_root = self.job.root_name, self.job.relative_root
        layout = self.input_layout
        source = self.job.input_name if layout else None
        return SavedSettings(
            self.settings, root, relative_root, model.name, model.fingerprint, layout, source
        )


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
    saved = SavedSettings.read(job.settings_file)
    earlier = EarlierLines(database, job)
    results_size = earlier.read(is_errors=False)
    begun = _begun(job, saved) if saved and earlier.exist() else None
    source = read_input(job.source, job.column, job.prompt_name, begun=begun)
    settings = settings_of(job, source.column)
    changes = saved.changes(settings, job) if saved else []
    # With another layout, the rows that failed have other keys.
    are_errors_stale = begun is None and saved is not None and saved.input_layout != source.layout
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
    if job.retry_failed or is_new or changes or are_errors_stale:
        # A row without a line is pending, so emptying the errors file retries its rows.
        earlier.forget_errors()
        errors_size = 0
    pending = PendingRows(job, database, earlier, storage)
    pending.fill(source.column, source.rows)
    return JobState(
        job, storage, earlier, pending, settings, saved, results_size, errors_size, source.layout
    )


def _begun(job: Job, saved: SavedSettings) -> Begun:
    # The first release failed rows that are read now. A retry gives them new keys, and in a job
    # with shards it would move them to other shards.
    layout = saved.input_layout or (FILES if job.retry_failed and not job.shard else None)
    return Begun(str(saved.settings.get("column")), layout)


def _warn_of_unused_sampling_flags(job: Job) -> None:
    given = [name for name in ("top_p", "top_k", "seed") if job.options.get(name) is not None]
    if given and job.options.get("temperature") == 0:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        log.warning("Without a --temperature above 0, no effect: %s", flags)
