"""Finds a file on this machine."""

import stat
import unicodedata
from contextlib import suppress
from os.path import lexists
from pathlib import Path

from tandem.batch.files.types import LocalFile, Stat
from tandem_core.errors import InvalidMedia


def find(root: Path, path: str) -> LocalFile:
    """The path may have Windows' backslashes, or another Unicode form than the file's name."""
    portable = path.strip().replace("\\", "/")
    composed, decomposed = (unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))
    for spelling in (path, portable, composed, decomposed):
        with suppress(OSError, ValueError):
            found = (file := root / spelling).stat()
            if stat.S_ISREG(found.st_mode):
                version = Stat(found.st_size, str(found.st_mtime_ns), found.st_mtime)
                return LocalFile(file, str(file), version)
    cause = "is not a regular file" if lexists(root / portable) else "does not exist"
    raise InvalidMedia(f"{root / portable} {cause}.")
