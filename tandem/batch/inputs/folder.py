"""Lists the images and videos in a folder and below it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import is_media_name

log = logging.getLogger(__name__)


def media_in(folder: Path) -> Iterator[str]:
    """Relative to the folder, and in the order of their names."""
    others, example, has_media = 0, "", False
    for name in _files(folder, "", frozenset()):
        if is_media_name(name):
            has_media = True
            yield name
        else:
            others, example = others + 1, example or name
    if others:
        log.warning(
            "Files left out, as not named like an image or a video: %d, such as %s",
            others,
            printable(example),
        )
    if not has_media:
        raise BatchError(f"{folder} has no images or videos. Is its disk mounted?")


def _files(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # A link that leads back up.
        return
    try:
        with os.scandir(folder) as entries:
            listing = sorted((e.name, _is_folder(e)) for e in entries if not e.name.startswith("."))
    except OSError as error:
        if not prefix:
            raise BatchError(f"Cannot list {folder}: {error.strerror}.") from error
        _leave_out(str(folder), error)
        return
    for name, is_folder in listing:
        if is_folder:
            yield from _files(folder / name, f"{prefix}{name}/", ancestors | {real})
        else:
            yield prefix + name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:  # Such as a link to itself.
        if not is_media_name(entry.name):  # Or else it fails as a row.
            _leave_out(entry.path, error)
        return False


def _leave_out(path: str, error: OSError) -> None:
    log.warning("Left out, as it cannot be read: %s: %s", printable(path), error.strerror)
