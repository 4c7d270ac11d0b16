"""What the results and errors files hold for one row."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic_core import from_json

_EVERY_WINDOW = -1  # All bits are set.


class Line(NamedTuple):
    """What a job needs to know of a line that an earlier run wrote."""

    key: str
    is_error: bool
    offset: int  # In the errors file or the results file.
    revision: int
    window: int | None
    windows: int
    is_cut_short: bool
    is_warned: bool
    files: str | None  # `tandem.files`, as JSON. Lines of older releases lack it.
    # These are for --skip-still.
    scene: int | None = None
    is_still: bool = False
    alerts: str | None = None  # As JSON. None for an error.

    @property
    def is_last_window(self) -> bool:
        return self.window is None or self.window == self.windows - 1


@dataclass(slots=True)
class RowStatus:
    """A row has one line, or one line for each window."""

    key: str
    lines: list[Line]
    windows: int = 1
    done: int = 0  # Bit i is set if window i has a line.
    revision: int = 0  # How often the video became shorter, so that its windows were done again.
    # The versions that the lines saw. If a file grew between its lines, the largest.
    files: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, key: str, lines: Iterable[Line]) -> Self:
        status = cls(key, list(lines))
        for line in status.lines:
            if line.revision > status.revision:
                status.begin_revision(line.revision)
            if line.revision == status.revision:
                status.windows = max(status.windows, line.windows)
                status.done |= _EVERY_WINDOW if line.window is None else 1 << line.window
        if seen := {line.files for line in status.lines if line.files}:
            status.files = max(map(from_json, seen), key=lambda files: files[0]["size"])
        return status

    @property
    def is_complete(self) -> bool:
        all_windows = (1 << self.windows) - 1
        return self.done & all_windows == all_windows

    @property
    def is_windowed(self) -> bool:
        return self.done > 0

    def has_window(self, index: int) -> bool:
        return bool(self.done & (1 << index))

    def begin_revision(self, revision: int) -> None:
        self.revision, self.windows, self.done = revision, 1, 0
