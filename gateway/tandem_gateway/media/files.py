"""Files on this gateway's disk: those that clients upload and name by id, and downloads."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import FileNotFound, InvalidMedia, MediaTooLarge, Overloaded
from tandem_core.v1.media_pb2 import Source
from tandem_gateway.auth import Tenant

# What even a tiny file takes of a disk. It also bounds the number of files.
_LEAST_BYTES = 64 << 10
_RETRY_AFTER_S = 10


@dataclass(slots=True, eq=False)
class StoredFile:
    path: Path
    owner: Tenant | None = None
    name: str = ""
    purpose: str = ""
    source: Source = field(default_factory=Source)
    created_at: float = field(default_factory=time.time)
    expires_at: float = 0
    lifetime_s: float | None = None  # If the client chose one. Use does not lengthen it.
    cost: int = 0
    holders: int = 0  # The store while it lists the file, and each request that names it.
    expiry: asyncio.TimerHandle | None = None

    @property
    def id(self) -> str:
        return self.path.name

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        with self.path.open("rb") as stream:
            while chunk := await asyncio.to_thread(stream.read, CHUNK_BYTES):
                yield chunk


class Files:
    """A file is kept until it expires or is deleted, so a full store refuses rather than evicts."""

    def __init__(self, folder: Path, capacity: int, ttl_s: float) -> None:
        self._folder = folder
        self._capacity = capacity
        self._ttl_s = ttl_s
        self._used = 0
        self._listed: dict[str, StoredFile] = {}

    @contextmanager
    def lending(self) -> Iterator[StoredFile]:
        """Yields a file to `fill` that nobody else can find, and then frees it."""
        file = StoredFile(self._folder / f"file-{secrets.token_hex(16)}", holders=1)
        try:
            yield file
        finally:
            self._release(file)

    @contextmanager
    def adding(self, owner: Tenant) -> Iterator[StoredFile]:
        """Yields a file to `fill` and describe, and lists it unless that fails."""
        with self.lending() as file:
            yield file
            file.owner = owner
            file.holders += 1
        self._listed[file.id] = file
        self._expire_in(file, file.lifetime_s or self._ttl_s)

    async def fill(self, file: StoredFile, chunks: AsyncIterable[bytes]) -> None:
        digest, size = hashlib.sha256(), 0
        try:
            # A cleaner of temporary files may have taken the folder.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with file.path.open("wb") as stream:

                def absorb(chunk: bytes) -> None:
                    digest.update(chunk)
                    stream.write(chunk)

                async for chunk in chunks:
                    size += len(chunk)
                    self._grow(file, max(size, _LEAST_BYTES))
                    await asyncio.to_thread(absorb, chunk)
        except OSError as error:
            raise Overloaded(
                f"The gateway cannot store the upload: {error.strerror}.",
                retry_after_s=_RETRY_AFTER_S,
            ) from error
        if not size:
            raise InvalidMedia("The file is empty.", param="file")
        file.source = Source(digest=digest.digest(), size_bytes=size)

    def find(self, file_id: str, tenant: Tenant) -> StoredFile:
        """To one tenant, another's file is as one that never was."""
        if (file := self._listed.get(file_id)) and not file.path.exists():
            self._unlist(file)
        if file_id not in self._listed or self._listed[file_id].owner != tenant:
            raise FileNotFound(
                f"There is no file {file_id[:100]!r}. It has expired, was deleted, or went to "
                "another gateway. Upload it again.",
                param="file_id",
            )
        return self._listed[file_id]

    def delete(self, file_id: str, tenant: Tenant) -> None:
        self._unlist(self.find(file_id, tenant))

    @contextmanager
    def using(self, file_ids: Iterable[str], tenant: Tenant) -> Iterator[dict[str, StoredFile]]:
        """They stay readable meanwhile, even if they expire or are deleted."""
        files = {file_id: self.find(file_id, tenant) for file_id in file_ids}
        for file in files.values():
            file.holders += 1
            if file.lifetime_s is None:
                self._expire_in(file, self._ttl_s)
        try:
            yield files
        finally:
            for file in files.values():
                self._release(file)

    def _grow(self, file: StoredFile, cost: int) -> None:
        if cost > self._capacity:
            raise MediaTooLarge(
                f"The file is over the limit of {self._capacity:,} bytes. Send it over gRPC, or "
                "raise --files-gb.",
                param="file",
            )
        if self._used + cost - file.cost > self._capacity:
            raise Overloaded(
                f"The gateway's {self._capacity:,} bytes for files are full. Delete the files that "
                "you are done with, wait for some to expire, or raise --files-gb.",
                retry_after_s=_RETRY_AFTER_S,
            )
        self._used += cost - file.cost
        file.cost = cost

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
        file.holders -= 1
        if not file.holders:
            file.path.unlink(missing_ok=True)
            self._used -= file.cost
