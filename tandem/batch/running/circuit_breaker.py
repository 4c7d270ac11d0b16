"""Stops a job when its failures have a common cause, so that it does not fail every row."""

from os.path import isfile
from pathlib import Path

from tandem.batch.errors import BatchStopped
from tandem.batch.inputs.rows import Row
from tandem_core.errors import (
    ContextLengthExceeded,
    InvalidMedia,
    InvalidRequest,
    MediaTooLarge,
    ModelNotFound,
    TandemError,
)

MAX_CONSECUTIVE_FAILURES = 20
# One row or the job's settings can cause these. Once the job has a caption, it is the row.
_ROW_OR_SETTINGS_ERRORS = (ContextLengthExceeded, MediaTooLarge, InvalidRequest)


class CircuitBreaker:
    def __init__(self, known_file: Path | None, *, has_captions: bool) -> None:
        self._known_file = known_file
        self._has_captions = has_captions
        self._failed_paths: set[str] = set()  # Since the last caption.
        self._last_error: TandemError | None = None

    @property
    def is_tripped(self) -> bool:
        """If true, nothing more is sent. A caption from a request in flight resets the breaker."""
        return len(self._failed_paths) >= MAX_CONSECUTIVE_FAILURES

    def on_caption(self, file: Path | None) -> None:
        self._known_file = file
        self._has_captions = True
        self._failed_paths.clear()

    def on_failure(self, row: Row, error: TandemError) -> None:
        """Raises at once if the model or the media's disk is gone."""
        if isinstance(error, ModelNotFound):
            raise BatchStopped(str(error)) from error
        if isinstance(error, InvalidMedia):
            if self._known_file and not isfile(self._known_file):  # noqa: PTH113
                raise BatchStopped(
                    f"{self._known_file} has vanished during the job. Is its disk still mounted? "
                    "Run the job again to resume."
                ) from error
            return
        is_row_at_fault = self._has_captions and isinstance(error, _ROW_OR_SETTINGS_ERRORS)
        if not (row.error or is_row_at_fault):
            self._failed_paths.add(row.path)
            self._last_error = error

    def raise_if_tripped(self) -> None:
        if self.is_tripped:
            raise BatchStopped(
                f"{len(self._failed_paths)} files in a row have failed, so the job has stopped. "
                "Fix the cause and run it with --retry-failed, or run it unchanged to skip those "
                f"files. The last error: {self._last_error}"
            )
