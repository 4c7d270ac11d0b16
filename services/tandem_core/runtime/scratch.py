"""A tier's temporary folder, which does not pile up when the tier is killed again and again."""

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
    """It is locked while in use, so one that can be locked was left by a tier that has died."""
    # Locks on folders do not reach across a network, so each machine sees to its own.
    prefix = f"tandem-on-{socket.gethostname()}+"
    made = Path(tempfile.mkdtemp(prefix="tandem-", dir=parent))
    for left in made.parent.glob(f"{prefix}*"):
        with suppress(OSError), _locked(left):
            shutil.rmtree(left)
    with _locked(made):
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
