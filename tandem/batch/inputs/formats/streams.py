"""Opens an input file, decompresses it, and turns its faults into errors that name the cause."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from tandem.batch.errors import BatchError
from tandem.batch.files import locations
from tandem.batch.inputs.formats.types import InputFile

_HEAD_BYTES = 512  # A tar's first header.
CHUNK_BYTES = 256 * 1024
STDIN = Path("-")
_UNDECODED = re.compile("[\udc80-\udcff]")  # What "surrogateescape" makes of invalid bytes.


@dataclass(frozen=True)
class Stream:
    data: IO[bytes]
    head: bytes  # The first bytes of `data`, which is still at its start.
    is_compressed: bool
    is_pipe: bool

    @cached_property
    def text(self) -> io.TextIOWrapper:
        """In UTF-8, UTF-16 or UTF-32. Give what is read from it to `check_text`."""
        encoding = json.detect_encoding(self.head[:4])
        return io.TextIOWrapper(self.data, encoding, "surrogateescape", newline="")

    @property
    def opening(self) -> str:
        """The text's first characters after any white space."""
        encoding = json.detect_encoding(self.head[:4])
        return self.head.decode(encoding, "replace").lstrip("\ufeff").lstrip()


def check_text(text: str, file: InputFile, line: int) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line += text.count("\n", 0, bad.start())
        raise BatchError(f"{file}, line {line}: this is not UTF-8. Save it as text in UTF-8.")


@contextmanager
def open_stream(file: InputFile) -> Iterator[Stream]:
    """Compression is detected from the content, because a pipe has no suffix."""
    try:
        is_stdin = file.location == STDIN
        opened = nullcontext(sys.stdin.buffer) if is_stdin else locations.open_binary(file.location)
        with opened as raw:
            is_pipe = is_stdin or not raw.seekable()
            head, data = _peek(raw, can_seek=not is_pipe)
            if (found := _decompressor(head, data)) is None:
                yield Stream(data, head, False, is_pipe)
                return
            with io.BufferedReader(_Decompressed(file, *found)) as plain:
                head, data = _peek(plain, can_seek=False)
                try:
                    yield Stream(data, head, True, is_pipe)
                except BatchError:
                    # Damage can look like a bad row. Only the checksum at the end tells them apart.
                    while not is_pipe and plain.read(CHUNK_BYTES):
                        pass
                    raise
    except OSError as error:
        raise BatchError(f"Cannot read {file}: {error.strerror or error}.") from error


def _decompressor(head: bytes, data: IO[bytes]) -> tuple[Callable[[int], bytes], Any] | None:
    """Returns the function that reads, and the library's own error."""
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(data).read1, zlib.error
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", head):
        return bz2.open(data).read1, OSError
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(data).read1, lzma.LZMAError
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.open(data).read1, zstd.ZstdError
    return None


class _Decompressed(io.RawIOBase):
    def __init__(self, file: InputFile, read: Callable[[int], bytes], error: Any) -> None:
        self._file, self._read, self._error = file, read, error
        self._failure: BatchError | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._failure is None:
            try:
                data = self._read(len(buffer))
                buffer[: len(data)] = data
                return len(data)
            except EOFError:
                self._failure = BatchError(f"{self._file} is cut off. Copy or download it again.")
            except (OSError, self._error) as error:
                if getattr(error, "errno", None):  # The disk failed, and the file may be fine.
                    raise
                self._failure = BatchError(f"{self._file} cannot be decompressed: {error}.")
        raise self._failure


class _Rewound(io.RawIOBase):
    """A stream that cannot seek, with the bytes that were read from it put back in front."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # `readinto1` would wait for a pipe even if it has bytes to give.
        data = self._head.read(len(buffer)) or self._rest.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _peek(stream: IO[bytes], *, can_seek: bool) -> tuple[bytes, IO[bytes]]:
    head = stream.read(_HEAD_BYTES)
    if can_seek:
        stream.seek(-len(head), io.SEEK_CUR)
        return head, stream
    return head, io.BufferedReader(_Rewound(head, stream))
