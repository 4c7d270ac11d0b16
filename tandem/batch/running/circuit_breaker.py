"""Tells a fault that every row would meet from a row's own."""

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

FILES_IN_A_ROW = 20
_MAYBE_THE_SETTINGS = (ContextLengthExceeded, MediaTooLarge, InvalidRequest)


class CircuitBreaker:
    def __init__(self, known_file: Path | None, *, has_captions: bool) -> None:
        self._known_file = known_file
        self._has_captions = has_captions
        self._failed_paths: set[str] = set()  # Since the last caption.
        self._last_error: TandemError | None = None

    @property
    def is_tripped(self) -> bool:
        """Nothing more is sent. A caption from a request that is under way resets it."""
        return len(self._failed_paths) >= FILES_IN_A_ROW

    def succeeded(self, file: Path | None) -> None:
        self._known_file, self._has_captions = file, True
        self._failed_paths.clear()

    def failed(self, row: Row, error: TandemError) -> None:
        """Raises if the failure is surely not the row's."""
        if isinstance(error, ModelNotFound):
            raise BatchStopped(str(error)) from error
        if isinstance(error, InvalidMedia):
            if self._known_file and not isfile(self._known_file):  # noqa: PTH113
                raise BatchStopped(
                    f"{self._known_file} has vanished during the job. Is its disk still mounted? "
                    "Run the job again to resume."
                ) from error
        elif not row.fault and not (self._has_captions and isinstance(error, _MAYBE_THE_SETTINGS)):
            self._failed_paths.add(row.path)
            self._last_error = error

    def check(self) -> None:
        if self.is_tripped:
            raise BatchStopped(
                f"{len(self._failed_paths)} files in a row have failed, so the job has stopped. "
                "Mend the cause and run it with --retry-failed, or run it as it is to go on past "
                f"them. The last error: {self._last_error}"
            )
