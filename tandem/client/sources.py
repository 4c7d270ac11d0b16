"""Media as the contract names it, by digest, and its bytes for when the server asks."""

import functools
import hashlib
import io
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from PIL import Image, ImageOps

from tandem.client.inputs import Content
from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidMedia, InvalidRequest, naming
from tandem_core.v1.media_pb2 import Source

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
_TIFF_MODES = {"CMYK", "I", "F", "I;16B"}
# File times are coarse, so a file this young could change again without them showing it.
_SETTLED_AFTER_S = 2.5
_REMEMBERED_FILES = 1024

# Threads that want the same thing take turns, so that a file is hashed, or a picture loaded, once.
_TURNS = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True, slots=True)
class Upload:
    name: str
    source: Source
    open: Callable[[], BinaryIO]
    frame_sizes: Sequence[int] = ()

    def chunks(self) -> Iterator[bytes]:
        size = self.source.size_bytes
        with naming(self.name), _reading(), self.open() as file:
            for at in range(0, size, CHUNK_BYTES):
                wanted = min(CHUNK_BYTES, size - at)
                if len(data := file.read(wanted)) < wanted:
                    raise InvalidMedia("The file became shorter while it was being sent.")
                yield data


def upload_of(content: "Content | Sequence[Content]", name: str) -> Upload:
    with naming(name), _reading():
        if isinstance(content, str | os.PathLike):
            path = _regular_file(content)
            return Upload(name, _source_of_file(path), lambda: path.open("rb"))
        is_frames = isinstance(content, list | tuple)
        pieces = list(map(_bytes_of, content)) if is_frames else [_bytes_of(content)]  # type: ignore[arg-type]
    data = b"".join(pieces)
    source = Source(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
    return Upload(name, source, lambda: io.BytesIO(data), list(map(len, pieces)) * is_frames)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidMedia(f"The file cannot be read: {cause}.") from error


def _regular_file(content: "str | os.PathLike[str]") -> Path:
    path = Path(content).absolute()
    # Opening a pipe could wait for ever, and it could not be read a second time.
    if not stat.S_ISREG(path.stat().st_mode):
        raise InvalidMedia("It is a folder, a pipe or a device, and not a file.")
    return path


def _source_of_file(path: Path) -> Source:
    status = path.stat()
    if time.time() - status.st_ctime < _SETTLED_AFTER_S:
        return _hash_file(path)
    with _TURNS[hash(path) % len(_TURNS)]:
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _hash_file_once(path, version)


@functools.lru_cache(_REMEMBERED_FILES)
def _hash_file_once(path: Path, version: object) -> Source:
    return _hash_file(path)


def _hash_file(path: Path) -> Source:
    with path.open("rb") as file:
        return Source(digest=hashlib.file_digest(file, "sha256").digest(), size_bytes=file.tell())


def _bytes_of(content: object) -> bytes:
    match content:
        case bytes() | bytearray() | memoryview():
            return bytes(content)
        case str() | os.PathLike():
            return _regular_file(content).read_bytes()
        case Image.Image():
            return _encoded_losslessly(content)
    raise InvalidRequest(
        f"Media must be a path, bytes or a PIL image, not {type(content).__name__}."
    )


def _encoded_losslessly(picture: Image.Image) -> bytes:
    with _TURNS[id(picture) % len(_TURNS)]:
        upright = ImageOps.exif_transpose(picture)
    if upright.mode not in _PNG_MODES | _TIFF_MODES:
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    buffer = io.BytesIO()
    upright.save(buffer, "PNG" if upright.mode in _PNG_MODES else "TIFF", compress_level=1)
    return buffer.getvalue()
