"""Stops a job when its failures have a common cause, so that it does not fail every row."""

from tandem.batch.errors import BatchStopped
from tandem.batch.files.storage import Storage
from tandem.batch.files.types import FileRef
from tandem.batch.inputs.rows import Row
from tandem_core import errors

MAX_CONSECUTIVE_FAILURES = 20
# A bad row or bad job settings can cause these. After any row has succeeded, the row is blamed.
_AMBIGUOUS_ERRORS = (errors.ContextLengthExceeded, errors.MediaTooLarge, errors.InvalidRequest)


class CircuitBreaker:
    def __init__(self, storage: Storage, known_file: FileRef | None, *, has_captions: bool) -> None:
        self._storage = storage
        self._known_file = known_file
        self._has_captions = has_captions
        self._failed_paths: set[str] = set()  # Since the last caption.
        self._last_error: errors.TandemError | None = None

    @property
    def is_tripped(self) -> bool:
        """If true, nothing more is sent. A caption from a request in flight resets the breaker."""
        return len(self._failed_paths) >= MAX_CONSECUTIVE_FAILURES

    def on_caption(self, row: Row) -> None:
        if self._storage.is_local(row.files[0]):
            self._known_file = row.files[0]
        self._has_captions = True
        self._failed_paths.clear()

    def on_failure(self, row: Row, error: errors.TandemError) -> None:
        """Raises at once if the model or the media's disk is gone."""
        if isinstance(error, errors.ModelNotFound):
            raise BatchStopped(str(error)) from error
        if isinstance(error, errors.InvalidMedia):
            self._check_known_file()
            return
        is_row_at_fault = self._has_captions and isinstance(error, _AMBIGUOUS_ERRORS)
        if not (row.error or is_row_at_fault):
            self._failed_paths.add(row.path)
            self._last_error = error

    def _check_known_file(self) -> None:
        try:
            if self._known_file and self._storage.is_local(self._known_file):
                self._storage.stat(self._known_file)
        except errors.InvalidMedia as error:
            raise BatchStopped(
                f"A file has vanished during the job: {error} Is its disk still mounted? Run the "
                "job again to resume."
            ) from error

    def raise_if_tripped(self) -> None:
        if self.is_tripped:
            raise BatchStopped(
                f"{len(self._failed_paths)} files in a row have failed, so the job has stopped. "
                "Fix the cause and run it with --retry-failed, or run it unchanged to skip those "
                f"files. The last error: {self._last_error}"
            )
