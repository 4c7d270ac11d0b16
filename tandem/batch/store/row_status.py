"""What earlier runs finished. The results and the errors are the only record of it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from tandem.batch.errors import BatchError
from tandem.batch.store.settings import check_version

_EVERY_WINDOW = -1


@dataclass(slots=True)
class RowStatus:
    """The lines that one row has."""

    key: str
    windows: int = 1
    done: int = 0  # A bit for each window.
    captioned: int = 0
    cut_short: int = 0
    failed: int = 0

    @property
    def is_complete(self) -> bool:
        return not ~self.done & ((1 << self.windows) - 1)

    @property
    def is_windowed(self) -> bool:
        return self.done > 0

    def has(self, window: int) -> bool:
        return bool(self.done >> window & 1)


def read_lines(path: Path, pasts: dict[str, RowStatus]) -> int:
    """Adds the file's lines to `pasts`. Returns its size without a last line that is torn."""
    size = 0
    try:
        if not path.is_file():
            return 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if not line.isspace():
                        _add(line, pasts, path)
                except ValueError:
                    # After a power cut, what never reached the disk can read as zeros.
                    if not line.endswith(b"\n") and line.startswith((b"{", b"\0")):
                        break
                    raise _unreadable(path, number, is_foreign=not size) from None
                except (KeyError, TypeError):
                    raise _unreadable(path, number, is_foreign=True) from None
                size += len(line)
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {error.strerror}.") from error
    return size


def _add(line: bytes, pasts: dict[str, RowStatus], path: Path) -> None:
    record = _parsed(line)
    stamp = record["tandem"]
    check_version(int(stamp["version"]), path)
    key = stamp["row"]
    past = pasts.get(key) or pasts.setdefault(key, RowStatus(key))
    if "window" in stamp:
        past.windows = max(past.windows, int(stamp["windows"]))
        past.done |= 1 << int(stamp["window"])
    else:
        past.done = _EVERY_WINDOW
    if "error" in record:
        past.failed += 1
    else:
        past.captioned += 1
        past.cut_short += record.get("finish_reason") == "length"


def _parsed(line: bytes) -> Any:
    try:
        return from_json(line, cache_strings="keys")  # Much quicker than the json module.
    except ValueError:
        # It refuses lone surrogates and huge integers, which a row's own columns can hold.
        return json.loads(line.decode("utf-8-sig"), parse_int=str)


def _unreadable(path: Path, number: int, *, is_foreign: bool) -> BatchError:
    if is_foreign:
        return BatchError(
            f"{path}, line {number}: tandem batch did not write this. Choose another --output. "
            "To take over another tool's job, give its file to --skip-done."
        )
    return BatchError(
        f"{path}, line {number}: this line is damaged. Delete it, and its row will be done again."
    )
