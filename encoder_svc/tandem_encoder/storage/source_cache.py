"""An LRU cache of uploaded media files on disk. A file in use is pinned and is never evicted."""

import asyncio
import hashlib
import itertools
import shutil
from collections import Counter, OrderedDict
from collections.abc import AsyncIterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidRequest, MediaTooLarge, Overloaded
from tandem_core.runtime.fairness import current_owner
from tandem_core.v1.media_pb2 import Source

_Key = tuple[bytes, bytes, int]  # Namespace, digest, size.
# Every file counts as at least this large.
_MIN_FILE_BYTES = 64 << 10
# Each file takes 2 KB of memory, and the capacity alone would allow 250,000 small ones.
_MAX_FILES = 2048
# Files are evicted to keep this much of the disk free, however large the capacity is.
_MIN_FREE_DISK_BYTES = 256 << 20
# The files that one tenant's requests pin may be this many times the room that they leave unpinned.
# So a tenant that is alone can pin three quarters of the capacity.
_MAX_PINNED_PER_ROOM_LEFT = 3
# Another request's upload counts as slow if it sends less than one chunk in this time.
_SLOW_UPLOAD_S = 2.0


@dataclass(slots=True, eq=False)
class CachedSource:
    key: _Key
    path: Path
    is_complete: bool = False
    received: int = 0
    counted_bytes: int = 0  # It grows as the file arrives, because a size is only a claim.
    upload_ended: asyncio.Event = field(default_factory=asyncio.Event)  # Also set on failure.
    pins: int = 0
    tenant: bytes = b""


class SourceCache:
    def __init__(self, folder: Path, capacity: int) -> None:
        self.used = 0
        self._folder = folder
        self._capacity = capacity
        self._paths = (folder / str(number) for number in itertools.count())
        self._cached: OrderedDict[_Key, CachedSource] = OrderedDict()  # Least recently used first.
        self._uploading: dict[_Key, CachedSource] = {}
        self._pinned_bytes: Counter[bytes] = Counter()  # By tenant, as is the next.
        self._open_requests: Counter[bytes] = Counter()

    async def wait_for_other_uploads(self, namespace: bytes, sources: Sequence[Source]) -> None:
        """Waits while other requests upload these files, so that each file is uploaded once.

        Returns early if such an upload is slow. The caller then uploads its own copy.
        """
        for source in sources:
            while file := self._uploading.get((namespace, source.digest, source.size_bytes)):
                before = file.received
                try:
                    await asyncio.wait_for(file.upload_ended.wait(), _SLOW_UPLOAD_S)
                except TimeoutError:
                    if file.received - before < CHUNK_BYTES:
                        return

    @contextmanager
    def reserve(self, namespace: bytes, sources: Sequence[Source]) -> Iterator[list[CachedSource]]:
        """Pins a file for every source, or for none. The caller must `fill` the incomplete ones."""
        keys = [(namespace, source.digest, source.size_bytes) for source in sources]
        total = sum(map(_counted_bytes, set(keys)))
        if total > self._capacity:
            raise MediaTooLarge(
                f"The media is {total:,} bytes in all, over the limit of {self._capacity:,}. "
                "Send less at once, or raise --spool-gb."
            )
        for key in keys:
            if key in self._cached and not self._cached[key].path.exists():
                self._evict(self._cached[key])
        known = {key: self._cached[key] for key in keys if key in self._cached}
        with self._counting_request(), self.pin(list(known.values())):
            self._check_share(sum(map(_counted_bytes, set(keys) - set(known))))
            new = {key: CachedSource(key, next(self._paths)) for key in set(keys) - set(known)}
            if new:
                # Refuse before the upload. Nothing is evicted or counted until bytes arrive.
                self._files_to_evict(sum(map(_counted_bytes, new)))
            with self.pin(list(new.values())):
                files = known | new
                self._uploading |= new
                try:
                    yield [files[key] for key in keys]
                finally:
                    for file in new.values():
                        self._end_upload(file)

    @contextmanager
    def pin(self, files: Sequence[CachedSource]) -> Iterator[None]:
        for file in files:
            if not file.pins:
                file.tenant = current_owner.get().tenant
                self._pinned_bytes[file.tenant] += file.counted_bytes
            file.pins += 1
        try:
            yield
        finally:
            for file in files:
                file.pins -= 1
                if not file.pins:
                    self._pinned_bytes[file.tenant] -= file.counted_bytes
                if self._cached.get(file.key) is file:
                    self._cached.move_to_end(file.key)
                elif not file.pins:
                    self._delete(file)

    async def fill(self, file: CachedSource, chunks: AsyncIterable[bytes]) -> None:
        digest = hashlib.sha256()
        try:
            if not file.key[2]:  # No chunk of an empty file arrives.
                self._grow(file, _MIN_FILE_BYTES)
            with file.path.open("wb") as stream:

                def write(chunk: bytes) -> None:
                    digest.update(chunk)
                    stream.write(chunk)

                async for chunk in chunks:
                    self._grow(file, max(file.received + len(chunk), _MIN_FILE_BYTES))
                    await asyncio.to_thread(write, chunk)
                    file.received += len(chunk)
        except OSError as error:
            raise Overloaded(
                f"The encoder cannot store the upload: {error.strerror}.", retry_after_s=5
            ) from error
        if digest.digest() != file.key[1]:
            raise InvalidRequest(
                f"The bytes have SHA-256 {digest.hexdigest()}, but were offered as "
                f"{file.key[1].hex()}. Did the file change meanwhile?"
            )
        file.is_complete = True
        self._cached.setdefault(file.key, file)
        self._end_upload(file)
        self._limit_file_count()

    def _limit_file_count(self) -> None:
        """Evicts only small files. The capacity bounds the others, which cost more to upload."""
        small_bytes = self._capacity / _MAX_FILES
        small = (f for f in self._cached.values() if f.counted_bytes < small_bytes and not f.pins)
        for file in list(itertools.islice(small, max(0, len(self._cached) - _MAX_FILES))):
            self._evict(file)

    def _end_upload(self, file: CachedSource) -> None:
        file.upload_ended.set()
        if self._uploading.get(file.key) is file:
            del self._uploading[file.key]

    @contextmanager
    def _counting_request(self) -> Iterator[None]:
        tenant = current_owner.get().tenant
        self._open_requests[tenant] += 1
        try:
            yield
        finally:
            self._open_requests[tenant] -= 1

    def _check_share(self, size: int) -> None:
        """Keeps room for other API keys. A key's only request may use all that is unpinned."""
        tenant = current_owner.get().tenant
        if not tenant or self._open_requests[tenant] <= 1:
            return
        room_left = self._capacity - self._pinned_bytes.total() - size
        if self._pinned_bytes[tenant] + size > _MAX_PINNED_PER_ROOM_LEFT * room_left:
            raise Overloaded(
                "This API key's other requests fill its share of the encoder's spool (--spool-gb).",
                retry_after_s=5,
            )

    def _grow(self, file: CachedSource, size: int) -> None:
        self._check_share(size - file.counted_bytes)
        for other in self._files_to_evict(size - file.counted_bytes):
            self._evict(other)
        self.used += size - file.counted_bytes
        self._pinned_bytes[file.tenant] += size - file.counted_bytes
        file.counted_bytes = size

    def _files_to_evict(self, size: int) -> list[CachedSource]:
        """Returns the unpinned files that must go so that `size` more bytes fit, or raises."""
        # A cleaner of temporary files may have deleted the folder.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        over_capacity = self.used + size - self._capacity
        over_disk = 0
        if size:
            over_disk = size + _MIN_FREE_DISK_BYTES - shutil.disk_usage(self._folder).free
        freed, evicted = 0, []
        for file in self._cached.values():
            if freed >= max(over_capacity, over_disk):
                break
            if not file.pins:
                freed += file.counted_bytes
                evicted.append(file)
        if freed < over_capacity:
            raise Overloaded(
                "The encoder's spool is full of other requests' media.", retry_after_s=5
            )
        return evicted

    def _evict(self, file: CachedSource) -> None:
        del self._cached[file.key]
        if not file.pins:
            self._delete(file)

    def _delete(self, file: CachedSource) -> None:
        file.path.unlink(missing_ok=True)
        self.used -= file.counted_bytes


def _counted_bytes(key: _Key) -> int:
    return max(key[2], _MIN_FILE_BYTES)
