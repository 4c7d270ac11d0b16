"""Lists the images, videos and PDFs in a folder and its subfolders."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tandem.batch.errors import BatchError, printable
from tandem.batch.inputs.columns import is_media_name, is_pdf_name

# A manifest's columns are not detected by these suffixes, so that its job keeps the same column.
_RARER_NAME = re.compile(
    r"\.(hif|hei[cf]s|avifs|jpe|h?26[45]|hevc|dav|mjpe?g|m2[pv]|m2t|3g2|f4v|qt|divx"
    r"|wtv|dv|y4m)$",
    re.IGNORECASE,
)
# A NAS or an operating system keeps thumbnails and deleted files in these, and does not hide them.
_SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
    *("$recycle.bin", "system volume information", "__macosx"),
}

log = logging.getLogger(__name__)


def media_in(folder: Path) -> Iterator[str]:
    """Yields paths relative to the folder, sorted by name."""
    skipped, example, has_media = 0, "", False
    for name in _walk(folder, "", frozenset()):
        if _is_taken(name):
            has_media = True
            yield name
        else:
            skipped += 1
            example = example or name
    if skipped:
        log.warning(
            "Files skipped, because they are not named like media or a PDF: %d, such as %s",
            skipped,
            printable(example),
        )
    if not has_media:
        raise BatchError(f"{folder} has no images or videos, and no PDFs. Is its disk mounted?")


def _is_taken(name: str) -> bool:
    return is_media_name(name) or is_pdf_name(name) or _RARER_NAME.search(name) is not None


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in ancestors:  # A symbolic link to a parent folder.
        return
    try:
        with os.scandir(folder) as entries:
            listing = sorted((e.name, _is_folder(e)) for e in entries if not e.name.startswith("."))
    except OSError as error:
        if not prefix:
            raise BatchError(f"Cannot list {folder}: {error.strerror}.") from error
        _warn_unreadable(str(folder), error)
        return
    for name, is_folder in listing:
        if not is_folder:
            yield prefix + name
        elif name.casefold() not in _SYSTEM_FOLDERS:
            yield from _walk(folder / name, f"{prefix}{name}/", ancestors | {real})


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:  # For example, a symbolic link to itself.
        if not _is_taken(entry.name):  # A media file is reported later, as a failed row.
            _warn_unreadable(entry.path, error)
        return False


def _warn_unreadable(path: str, error: OSError) -> None:
    log.warning("Skipped, because it cannot be read: %s: %s", printable(path), error.strerror)
