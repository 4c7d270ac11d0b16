"""Lists the images and videos in a folder and below it."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from tandem.batch.columns import is_media_name
from tandem.batch.errors import BatchError, printable

log = logging.getLogger(__name__)


def media_in(folder: Path) -> Iterator[str]:
    """Relative to the folder, and in the order of their names."""
    others, example = 0, ""
    for name in _files(folder, "", frozenset()):
        if is_media_name(name):
            yield name
        else:
            others, example = others + 1, example or name
    if others:
        log.warning(
            "Files left out, as not named like an image or a video: %d, such as %s",
            others,
            printable(example),
        )


def _files(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # A link that leads back up.
        return
    try:
        with os.scandir(folder) as entries:
            listing = sorted((e.name, e.is_dir()) for e in entries if not e.name.startswith("."))
    except OSError as error:
        raise BatchError(f"Cannot list {folder}: {error.strerror}.") from error
    for name, is_folder in listing:
        if is_folder:
            yield from _files(folder / name, f"{prefix}{name}/", ancestors | {real})
        else:
            yield prefix + name
