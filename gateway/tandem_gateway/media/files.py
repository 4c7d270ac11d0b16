"""Files on this gateway's disk: uploads to /v1/files, and downloads of URLs."""

import asyncio
import hashlib
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import FileNotFound, InvalidMedia, MediaTooLarge, Overloaded
from tandem_core.v1.media_pb2 import Source
from tandem_gateway.auth import Tenant

# Every file counts as at least this size. This also limits the number of files.
_MIN_FILE_BYTES = 64 << 10
_RETRY_AFTER_S = 10
# If there are several keys, each may hold this share of the room that the others leave.
_LARGEST_SHARE = 3 / 4


@dataclass(slots=True, eq=False)
class StoredFile:
    path: Path
    owner: Tenant | None = None
    label: str = ""  # Of the key whose share it counts towards.
    name: str = ""
    purpose: str = ""
    source: Source = field(default_factory=Source)
    created_at: float = field(default_factory=time.time)
    expires_at: float = 0
    lifetime_s: float | None = None  # Set by the client. If None, each use restarts the TTL.
    counted_bytes: int = 0
    ref_count: int = 0  # One for the store's list, and one for each request that uses the file.
    expiry: asyncio.TimerHandle | None = None

    @property
    def id(self) -> str:
        return self.path.name

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        with self.path.open("rb") as stream:
            while chunk := await asyncio.to_thread(stream.read, CHUNK_BYTES):
                yield chunk


class FileStore:
    """Keeps a file until it expires or is deleted. A full store refuses, and never evicts."""

    def __init__(self, folder: Path, capacity: int, ttl_s: float, labels: int) -> None:
        """`labels` is the number of labels that the API keys have."""
        self._folder = folder
        self._capacity = capacity
        self._ttl_s = ttl_s
        self._share = _LARGEST_SHARE if labels > 1 else 1
        self._used: Counter[str] = Counter()  # By label.
        self._listed: dict[str, StoredFile] = {}

    @contextmanager
    def temporary(self, label: str) -> Iterator[StoredFile]:
        """Yields an empty file to `fill`. No other request can find it, and it is deleted after."""
        file = self._new_file(label)
        try:
            yield file
        finally:
            self._release(file)

    @contextmanager
    def add(self, owner: Tenant) -> Iterator[StoredFile]:
        """Yields an empty file to `fill`. If the block succeeds, its owner can find it by id."""
        with self.temporary(owner.label) as file:
            yield file
            file.owner = owner
            file.ref_count += 1
        self._listed[file.id] = file
        self._expire_in(file, file.lifetime_s or self._ttl_s)

    async def fill(self, file: StoredFile, chunks: AsyncIterable[bytes]) -> None:
        digest, size = hashlib.sha256(), 0
        with reporting_disk_errors():
            # A cleaner of temporary files may have removed the folder.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with file.path.open("wb") as stream:

                def write(chunk: bytes) -> None:
                    digest.update(chunk)
                    stream.write(chunk)

                async for chunk in chunks:
                    size += len(chunk)
                    self._reserve(file, max(size, _MIN_FILE_BYTES))
                    await asyncio.to_thread(write, chunk)
        if not size:
            raise InvalidMedia("The file is empty.", param="file")
        file.source = Source(digest=digest.digest(), size_bytes=size)

    def find(self, file_id: str, tenant: Tenant) -> StoredFile:
        """Another tenant's file gives the same error as a file that does not exist."""
        if (file := self._listed.get(file_id)) and not file.path.exists():
            self._unlist(file)
        if file_id not in self._listed or self._listed[file_id].owner != tenant:
            raise no_such_file(file_id)
        return self._listed[file_id]

    def delete(self, file_id: str, tenant: Tenant) -> None:
        self._unlist(self.find(file_id, tenant))

    @contextmanager
    def use(self, file_ids: Iterable[str], tenant: Tenant) -> Iterator[dict[str, StoredFile]]:
        """The files stay readable inside the block, even if they expire or are deleted."""
        files = {file_id: self.find(file_id, tenant) for file_id in file_ids}
        for file in files.values():
            file.ref_count += 1
            if file.lifetime_s is None:
                self._expire_in(file, self._ttl_s)
        try:
            yield files
        finally:
            for file in files.values():
                self._release(file)

    def _new_file(self, label: str) -> StoredFile:
        return StoredFile(self._folder / f"file-{secrets.token_hex(16)}", label=label, ref_count=1)

    def _reserve(self, file: StoredFile, size: int) -> None:
        if size > (largest := int(self._share * self._capacity)):
            raise MediaTooLarge(
                f"The file is over the limit of {largest:,} bytes. Send it over gRPC, or raise "
                "--files-gb.",
                param="file",
            )
        own = self._used[file.label]
        room = int(self._share * (self._capacity - (self._used.total() - own)))
        if own + size - file.counted_bytes > room:
            whose = "The gateway's" if self._share == 1 else "This API key's"
            raise Overloaded(
                f"{whose} {room:,} bytes for files are full. Delete the files that you are done "
                "with, wait for some to expire, or raise --files-gb.",
                retry_after_s=_RETRY_AFTER_S,
            )
        self._used[file.label] += size - file.counted_bytes
        file.counted_bytes = size

    def _expire_in(self, file: StoredFile, seconds: float) -> None:
        if file.expiry:
            file.expiry.cancel()
        file.expires_at = time.time() + seconds
        file.expiry = asyncio.get_running_loop().call_later(seconds, self._unlist, file)

    def _unlist(self, file: StoredFile) -> None:
        if file.expiry:
            file.expiry.cancel()
        del self._listed[file.id]
        self._release(file)

    def _release(self, file: StoredFile) -> None:
        file.ref_count -= 1
        if not file.ref_count:
            file.path.unlink(missing_ok=True)
            self._used[file.label] -= file.counted_bytes


def no_such_file(file_id: str) -> FileNotFound:
    return FileNotFound(
        f"There is no file {file_id[:100]!r}. It has expired, was deleted, or went to another "
        "gateway. Upload it again.",
        param="file_id",
    )


@contextmanager
def reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Overloaded(
            f"The gateway cannot store the upload: {error.strerror}.", retry_after_s=_RETRY_AFTER_S
        ) from error
