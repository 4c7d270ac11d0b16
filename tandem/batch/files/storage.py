"""The one interface through which a job reaches its rows' files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tandem.batch.files import local
from tandem.batch.files.types import FileRef, LocalFile, Stat


class Lease:
    """Keeps a row's files on this machine until it is released."""

    def __init__(self, root: Path, refs: Sequence[FileRef]) -> None:
        self._root, self._refs = root, refs

    @property
    def is_ready(self) -> bool:
        """If true, `files` does not wait for a download."""
        return True

    def files(self) -> list[LocalFile]:
        """Raises a TandemError if the row is at fault, and a BatchError if the job must stop."""
        return [local.find(self._root, str(ref)) for ref in self._refs]

    def release(self) -> None:
        pass


class Storage:
    """Any thread may call it."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @property
    def has_room(self) -> bool:
        """Whether to lease more files ahead of need."""
        return True

    def stat(self, ref: FileRef) -> Stat:
        """Downloads nothing. Raises as `Lease.files` does."""
        return local.find(self._root, ref).stat if isinstance(ref, str) else ref.stat

    def lease(self, refs: Sequence[FileRef], on_ready: Callable[[], None] = lambda: None) -> Lease:
        """Returns at once. If the lease is not ready yet, another thread calls `on_ready` later."""
        return Lease(self._root, refs)

    def close(self) -> None:
        pass
