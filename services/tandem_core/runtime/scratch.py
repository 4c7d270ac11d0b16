"""A tier's temporary folder. Folders that killed tiers left behind are removed."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def scratch_folder(parent: str | None) -> Iterator[Path]:
    """A tier holds a lock on its folder. So an unlocked folder belongs to a tier that has died."""
    # Folder locks do not work across a network, so each machine removes only its own folders.
    prefix = f"tandem-on-{socket.gethostname()}+"
    made = Path(tempfile.mkdtemp(prefix="tandem-", dir=parent))
    for other in made.parent.glob(f"{prefix}*"):
        with suppress(OSError), _locked(other):
            shutil.rmtree(other)
    with _locked(made):  # It gets the prefix only once it is locked, so no other tier removes it.
        folder = made.rename(made.with_name(prefix + made.name.removeprefix("tandem-")))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
