"""Lists the files in a folder and its subfolders, in order and in little memory."""

import heapq
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.files import locations
from tandem.batch.files.locations import Location
from tandem.batch.inputs.columns import names_a_file

_NAMES_IN_A_RUN = 50_000
# A NAS or an operating system keeps thumbnails and deleted files in these, and does not hide them.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
    *("$recycle.bin", "system volume information", "__macosx"),
}

log = logging.getLogger(__name__)


class Names:
    """A list of file names that takes a small part of the memory of Python's own."""

    def __init__(self, names: Iterable[str], *, is_sorted: bool = False) -> None:
        unread, self._is_sorted = iter(names), is_sorted
        self._runs: list[bytes] = []
        while run := list(islice(unread, _NAMES_IN_A_RUN)):
            joined = "\0".join(sorted(run) if is_sorted else run)
            self._runs.append(zlib.compress(joined.encode(errors="surrogatepass"), 1))

    def __iter__(self) -> Iterator[str]:
        runs = map(_names_in, self._runs)
        return heapq.merge(*runs) if self._is_sorted else chain.from_iterable(runs)


def _names_in(run: bytes) -> Iterator[str]:
    for name in re.finditer(rb"[^\0]+", zlib.decompress(run)):
        yield name[0].decode(errors="surrogatepass")


def files_in(folder: Location) -> Iterator[str]:
    """Yields paths relative to the folder, sorted by name, without hidden and system files."""
    if isinstance(folder, Path):
        return _walk(folder, "", frozenset())
    return (name for name in locations.walk(folder) if not is_hidden(name))


def is_hidden(path: str) -> bool:
    return any(part[:1] == "." or part.casefold() in _SYSTEM_FOLDERS for part in path.split("/"))


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # A symbolic link to a parent folder.
        return
    try:
        with os.scandir(folder) as entries:
            shown = (entry for entry in entries if not entry.name.startswith("."))
            # This mark of a folder sorts before every character, so it keeps the names' order.
            listing = Names(
                (f"{e.name}\1/" if _is_folder(e) else e.name for e in shown), is_sorted=True
            )
    except OSError as error:
        if not prefix:
            raise BatchError(f"Cannot list {folder}: {error.strerror}.") from error
        _warn_unreadable(str(folder), error)
        return
    for marked in listing:
        if (name := marked.removesuffix("\1/")) == marked:
            yield prefix + name
        elif name.casefold() not in _SYSTEM_FOLDERS:
            yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {real})


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:  # For example, a symbolic link to itself.
        if not names_a_file(entry.name):  # A media file is reported later, as a failed row.
            _warn_unreadable(entry.path, error)
        return False


def _warn_unreadable(path: str, error: OSError) -> None:
    log.warning("Skipped, because it cannot be read: %s: %s", printable(path), error.strerror)
