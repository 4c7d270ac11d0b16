"""The one interface through which a job reaches its rows' files."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from tandem.batch.errors import BatchStopped
from tandem.batch.files import local, remote
from tandem.batch.files.copies import Copies, Workspace
from tandem.batch.files.disk import DiskBudget
from tandem.batch.files.locations import Location
from tandem.batch.files.retries import Retries
from tandem.batch.files.types import Embedded, FileRef, LocalFile, Stat
from tandem.batch.files.url import Url, as_url
from tandem_core.runtime.scratch import scratch_folder

T = TypeVar("T")
_Source = str | Url | Embedded  # A string is a path on this machine.

PREFETCH_GB = 2.0
_MAX_DOWNLOADS = 16
_MAX_RETRYING = 256  # Counted apart, so that a dead host does not hold up other hosts' rows.


class Lease:
    """Keeps a row's files on this machine until it is released."""

    def __init__(
        self,
        root: Path,
        sources: Sequence[_Source],
        copied: Future[list[LocalFile]] | None = None,
        release: Callable[[], object] = lambda: None,
    ) -> None:
        self._root, self._sources, self._copied, self._release = root, sources, copied, release

    @property
    def is_ready(self) -> bool:
        """If true, `files` does not wait for a download."""
        return self._copied is None or self._copied.done()

    def files(self) -> list[LocalFile]:
        """Raises a TandemError if the row is at fault, and a BatchError if the job must stop."""
        copies = iter(_result(self._copied) if self._copied else ())
        return [
            local.find(self._root, source) if isinstance(source, str) else next(copies)
            for source in self._sources
        ]

    def release(self) -> None:
        self._release()


class Storage:
    """Any thread may call it."""

    def __init__(
        self, root: Location, *, prefetch_gb: float = PREFETCH_GB, outage_timeout: float = 0
    ) -> None:
        self._root = root
        self._local_root = root if isinstance(root, Path) else Path()
        self._disk = DiskBudget(int(prefetch_gb * 1e9))
        self._retries = Retries(outage_timeout)
        self._lock = threading.RLock()
        self._workspace: Workspace | None = None  # A job with only local files needs none.
        self._cleanup = ExitStack()
        self._unready: set[Copies] = set()
        self._running: set[Future[Any]] = set()
        self._is_closed = False

    @property
    def has_room(self) -> bool:
        """Whether to lease more files ahead of need."""
        retrying = self.retrying
        is_busy = len(self._unready) - retrying >= _MAX_DOWNLOADS or retrying >= _MAX_RETRYING
        return not is_busy and self._disk.has_room

    @property
    def retrying(self) -> int:
        """How many leases wait for a store that has failed."""
        with self._lock:
            return sum(copies.is_retrying for copies in self._unready)

    def is_local(self, ref: FileRef) -> bool:
        return isinstance(self._resolve(ref), str)

    def name(self, ref: FileRef) -> str:
        """For messages."""
        source = self._resolve(ref)
        if isinstance(source, Embedded):
            return source.name
        return str(self._local_root / source if isinstance(source, str) else source)

    def stat(self, ref: FileRef) -> Stat:
        """Downloads nothing. Raises as `Lease.files` does, or `Unknown` if it got no answer."""
        match source := self._resolve(ref):
            case str():
                self._retries.local_files += 1
                return local.find(self._local_root, source).stat
            case Url():
                return _result(self._start(self._retries.look(source)))
        return source.stat

    def lease(self, refs: Sequence[FileRef], on_ready: Callable[[], None] = lambda: None) -> Lease:
        """Returns at once. If the lease is not ready yet, another thread calls `on_ready` later."""
        sources = [self._resolve(ref) for ref in refs]
        elsewhere = [source for source in sources if not isinstance(source, str)]
        self._retries.local_files += sum(not isinstance(source, Url) for source in sources)
        if not elsewhere:
            return Lease(self._local_root, sources)
        copies = Copies(self._open_workspace(), elsewhere)
        copied: Future[list[LocalFile]] = Future()

        def finish(_: object) -> None:
            with self._lock:
                self._unready.discard(copies)
            on_ready()

        with self._lock:
            self._unready.add(copies)
        copied.add_done_callback(finish)
        holding = self._start(_hold(copies, copied))
        holding.add_done_callback(lambda _: copied.cancel())
        return Lease(self._local_root, sources, copied, holding.cancel)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            running = list(self._running)
        for work in running:
            work.cancel()
        if self._workspace:
            remote.start(asyncio.sleep(0)).result()  # After this, no download writes any more.
            self._workspace.reader.shutdown(wait=False, cancel_futures=True)
        self._cleanup.close()
        remote.forget_clients()

    def _resolve(self, ref: FileRef) -> _Source:
        if isinstance(ref, Embedded):
            return ref
        if url := as_url(ref):
            if url.scheme != "file":
                return url
            ref = str(local.path_of(url))
        elif isinstance(self._root, Url) and not ref.startswith("/"):
            return self._root / ref.strip().replace("\\", "/")
        return ref

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._is_closed:
                work.close()
                raise BatchStopped("The job has stopped.")
            self._running.add(future := remote.start(work))
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            self._running.discard(future)

    def _open_workspace(self) -> Workspace:
        with self._lock:
            if self._workspace is None:
                try:
                    folder = self._cleanup.enter_context(scratch_folder(None))
                except OSError as error:
                    raise BatchStopped(
                        f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR."
                    ) from error
                self._workspace = Workspace(folder, self._disk, self._retries)
            return self._workspace


async def _hold(copies: Copies, copied: Future[list[LocalFile]]) -> None:
    """Makes the copies, and keeps them until it is cancelled."""
    try:
        files = await copies.make()
        if copied.set_running_or_notify_cancel():
            copied.set_result(files)
            await asyncio.Event().wait()
    except Exception as error:
        if copied.set_running_or_notify_cancel():
            copied.set_exception(error)
    finally:
        copies.remove()


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise BatchStopped("The job has stopped.") from None
