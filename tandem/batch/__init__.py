"""Batch jobs, which caption many files and can be resumed. Start reading at `api.run_job`."""

from tandem.batch.api import run_batch
from tandem.batch.errors import BatchError, BatchStopped
from tandem.batch.store.report import BatchReport

__all__ = ["BatchError", "BatchReport", "BatchStopped", "run_batch"]
