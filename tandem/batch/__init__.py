"""Jobs that caption a folder or a manifest, and resume exactly."""

from tandem.batch.api import run_batch
from tandem.batch.errors import BatchError, BatchStopped
from tandem.batch.store.report import BatchReport

__all__ = ["BatchError", "BatchReport", "BatchStopped", "run_batch"]
