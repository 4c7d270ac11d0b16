"""Reads which rows earlier runs finished. The results and errors files are the only record."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tandem.batch import exact_json
from tandem.batch.errors import BatchError
from tandem.batch.store.settings import check_version

_EVERY_WINDOW = -1  # All bits are set.
_DAMAGED = "this line is damaged. Delete it, and its row will be done again."
_FROM_OTHER_TOOL = (
    "tandem batch did not write this. Choose another --output. "
    "To take over another tool's job, give its file to --skip-done."
)


@dataclass(slots=True)
class RowStatus:
    """What the output holds for one row. A row has one line, or one line for each window."""

    key: str
    windows: int = 1
    done: int = 0  # Bit i is set if window i has a line. A set would take too much memory.
    revision: int = 0  # How often the video became shorter, so that its windows were done again.
    captioned: int = 0
    cut_short: int = 0
    warned: int = 0
    failed: int = 0

    @property
    def request_digest(self) -> str:
        """The first part of the key, which depends only on the path, prompt and times."""
        return self.key.partition("-")[0]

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


def read_statuses(path: Path, statuses: dict[str, RowStatus]) -> int:
    """Adds the file's lines to `statuses`. Returns its size, without a partial last line."""
    size = 0
    try:
        if not path.is_file():
            return 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if not line.isspace():
                        _add_line(line, statuses, path)
                except ValueError:
                    # The last line may be partial. After a power cut, it may be all zeros.
                    if not line.endswith(b"\n") and line.startswith((b"{", b"\0")):
                        break
                    problem = _DAMAGED if size else _FROM_OTHER_TOOL
                    raise BatchError(f"{path}, line {number}: {problem}") from None
                except (KeyError, TypeError):
                    raise BatchError(f"{path}, line {number}: {_FROM_OTHER_TOOL}") from None
                size += len(line)
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {error.strerror}.") from error
    return size


def columns_of_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each line's key and columns, from a file that `read_statuses` has checked."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):  # A blank line, or a partial last line.
                    record = exact_json.parse(line.decode("utf-8-sig"))
                    yield record["tandem"]["row"], record


def _add_line(line: bytes, statuses: dict[str, RowStatus], path: Path) -> None:
    record = _parse(line)
    stamp = record["tandem"]
    check_version(int(stamp["version"]), path)
    key = stamp["row"]
    status = statuses.setdefault(key, RowStatus(key))
    if (revision := stamp.get("revision", 0)) > status.revision:
        status.begin_revision(revision)
    if revision == status.revision:
        if "window" in stamp:
            status.windows = max(status.windows, int(stamp["windows"]))
            status.done |= 1 << int(stamp["window"])
        else:
            status.done = _EVERY_WINDOW
    if "error" in record:
        status.failed += 1
    else:
        status.captioned += 1
        if record.get("finish_reason") == "length":
            status.cut_short += 1
        if stamp.get("warned"):
            status.warned += 1


def _parse(line: bytes) -> Any:
    try:
        return from_json(line, cache_strings="keys")  # Much quicker than the json module.
    except ValueError:
        # from_json refuses lone surrogates and huge integers, which a row's columns can hold.
        return json.loads(line.decode("utf-8-sig"), parse_int=str)
