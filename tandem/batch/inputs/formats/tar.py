"""Lists a tar's members, and reads them again when the job needs them."""

import io
import shutil
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any

from tandem.batch.errors import BatchError
from tandem.batch.files import locations
from tandem.batch.files.types import Stat
from tandem.batch.inputs.formats import cursor
from tandem.batch.inputs.formats.streams import CHUNK_BYTES, Stream, open_stream
from tandem.batch.inputs.formats.types import InputFile, ShardFile

SAMPLED_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Member(ShardFile):
    number: int
    offset: int | None  # Of its header. None in a compressed tar, which is read from its start.

    def copy_to(self, target: IO[bytes]) -> None:
        if self.offset is None:
            cursor.copy(self, (self.number, 0), _files, target)
            return
        with locations.open_binary(self.shard.location) as shard:
            shard.seek(self.offset)
            try:
                with tarfile.open(fileobj=shard, mode="r:") as tar:
                    info = tar.next()
                    if not (info and info.isfile() and (data := tar.extractfile(info))):
                        raise self.changed()
                    if stat_of(info, head := data.read(SAMPLED_BYTES)) != self.stat:
                        raise self.changed()
                    target.write(head)
                    shutil.copyfileobj(data, target, CHUNK_BYTES)
            except tarfile.TarError:
                raise self.changed() from None


def stat_of(info: tarfile.TarInfo, head: bytes) -> Stat:
    """Many tools give every member the same time, so the tag also has a hash of the first bytes."""
    return Stat(info.size, f"{info.mtime}-{zlib.crc32(head):08x}", None)


def members(
    file: InputFile, stream: Stream
) -> Iterator[tuple[tarfile.TarInfo, Callable[[int], bytes]]]:
    """Yields each member that is not a folder, with a function that reads its next bytes."""
    source: Any = _Source(stream.data)
    previous = "its start"

    def fault() -> BatchError:
        cause = "cut off" if source.is_at_end else "damaged"
        return BatchError(f"{file} is a tar that is {cause} after {previous}.")

    def read(size: int) -> bytes:
        try:
            return data.read(size) if data else b""
        except tarfile.TarError:
            raise fault() from None

    try:
        tar = tarfile.open(fileobj=source, mode="r:")  # noqa: SIM115 (it owns no file)
        is_complete = False
        while True:
            if info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                is_complete, previous = False, f"the header of {info.name}"
                if not info.isdir():
                    data = tar.extractfile(info) if info.isfile() else None
                    yield info, read
            # tarfile takes a bad or missing header for the end. The true end is a block of zeros,
            # and another tar may follow it.
            elif source.is_zeros and (is_complete or not source.is_at_end):
                if source.is_at_end:
                    return
                is_complete, tar.offset = True, source.tell()
            else:
                raise fault()
    except tarfile.TarError:
        raise fault() from None


def _files(shard: InputFile, _: Callable[[], int]) -> Generator[cursor.Item, None, None]:
    with open_stream(shard) as stream:
        for number, (_info, read) in enumerate(members(shard, stream)):
            yield (number, 0), chunks(b"", read)


def chunks(head: bytes, read: Callable[[int], bytes]) -> Iterator[bytes]:
    yield head
    yield from iter(lambda: read(CHUNK_BYTES), b"")


class _Source:
    """Lets tarfile skip forward in any stream, and notes what the last read gave."""

    def __init__(self, data: IO[bytes]) -> None:
        self._data, self._at = data, 0
        self.is_at_end = self.is_zeros = False

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        data = self._data.read(size)
        self._at += len(data)
        self.is_at_end = len(data) < size
        self.is_zeros = size == tarfile.BLOCKSIZE and not data.strip(b"\0")
        return data

    def seek(self, offset: int) -> None:
        if offset != self._at and self._data.seekable():
            self._data.seek(offset - self._at, io.SEEK_CUR)
            self._at = offset
        while self._at < offset and self.read(min(CHUNK_BYTES, offset - self._at)):
            pass
