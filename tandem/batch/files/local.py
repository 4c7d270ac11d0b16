"""Finds a file on this machine."""

import os
import stat
import unicodedata
from contextlib import suppress
from os.path import lexists
from pathlib import Path
from urllib.parse import unquote

from tandem.batch.files.types import LocalFile, Stat
from tandem.batch.files.url import Url
from tandem_core.errors import InvalidMedia


def find(root: Path, path: str) -> LocalFile:
    """The path may have Windows' backslashes, or another Unicode form than the file's name."""
    portable = path.strip().replace("\\", "/")
    composed, decomposed = (unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))
    for spelling in (path, portable, composed, decomposed):
        with suppress(OSError, ValueError):
            found = (file := root / spelling).stat()
            if stat.S_ISREG(found.st_mode):
                return LocalFile(file, str(file), stat_of(found))
    cause = "is not a regular file" if lexists(root / portable) else "does not exist"
    raise InvalidMedia(f"{root / portable} {cause}.")


def stat_of(found: os.stat_result) -> Stat:
    return Stat(found.st_size, str(found.st_mtime_ns), found.st_mtime)


def path_of(url: Url) -> Path:
    """Some programs percent-encode the path of a file:// URL, and others do not."""
    path = url.full.removeprefix("file://")
    if path.startswith("localhost/"):
        path = path.removeprefix("localhost")
    return Path(path if lexists(path) else unquote(path, errors="surrogateescape"))
