"""A locked, append-only file of lines. A kill or a full disk cannot damage the earlier lines."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tandem.batch.errors import BatchError, BatchStopped

_BAD_PATH_ERRNOS = (errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST, errno.EACCES)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into the job's error: a bad path refuses it, and a full disk stops it."""
    try:
        yield
    except OSError as error:
        kind = BatchError if error.errno in _BAD_PATH_ERRNOS else BatchStopped
        raise kind(
            f"Cannot write {path}: {error.strerror}. Fix that and run the same command again."
        ) from error


def write_atomically(path: Path, lines: Iterable[bytes]) -> None:
    """The file is on disk when this returns."""
    temporary = path.with_name(f"{path.name}.tmp")
    with writing(path):
        with temporary.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        _replace(temporary, path)


def _replace(temporary: Path, path: Path) -> None:
    temporary.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class AppendOnlyFile:
    def __init__(self, path: Path) -> None:
        """Locks the file. The system releases the lock when the process ends, even by a kill."""
        self._path = path
        self._is_synced = True
        with writing(path):
            self.is_new = not path.exists()
            if not (self.is_new or path.is_file()):
                raise BatchError(
                    f"{path} is not a regular file, so a job could not resume from it."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise BatchError(
                    f"Another run is writing {path}. Wait for it, or choose another --output."
                ) from None
            if self._file.seek(0, os.SEEK_END):  # Another run may have written before our lock.
                self.is_new = False

    def truncate(self, size: int) -> None:
        """Keeps the first `size` bytes, and adds a newline if they do not end with one."""
        with writing(self._path):
            if size != self._file.seek(0, os.SEEK_END):
                self._file.truncate(size)
                self._is_synced = False
            if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
                self.append(b"\n")
        self.sync()

    def append(self, line: bytes) -> None:
        """The write is unbuffered, so a kill after this returns cannot lose the line."""
        self._is_synced = False
        with writing(self._path):
            start = self._file.seek(0, os.SEEK_END)
            try:
                while line:
                    line = line[self._file.write(line) :]
            except OSError:
                with suppress(OSError):  # If this fails too, the next run drops the partial line.
                    self._file.truncate(start)
                raise

    def move_lines(self, offsets: Iterator[int], to: "AppendOnlyFile") -> None:
        """Moves the lines that start at these sorted offsets. A kill leaves each in some file."""
        real = self._path.resolve()
        temporary = real.with_name(f"{real.name}.tmp")
        with writing(real), real.open("rb") as old:
            kept = AppendOnlyFile(temporary)  # It is locked before it takes this file's place.
            try:
                kept.truncate(0)
                offset, next_moved = 0, next(offsets, None)
                for line in old:
                    (to if offset == next_moved else kept).append(line)
                    if offset == next_moved:
                        next_moved = next(offsets, None)
                    offset += len(line)
                to.sync()
                kept.sync()
                shutil.copymode(real, temporary)
                _replace(temporary, real)
                self._file, kept._file = kept._file, self._file
            finally:
                kept._file.close()
                temporary.unlink(missing_ok=True)

    def sync(self) -> None:
        if self._is_synced:
            return
        with writing(self._path):
            os.fsync(self._file.fileno())
            # An editor saves by replacing the file. Later lines would go to the deleted one.
            if not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                raise BatchStopped(f"{self._path} was replaced during the run. Run it again.")
        self._is_synced = True

    def close(self) -> None:
        with self._file:
            self.sync()
