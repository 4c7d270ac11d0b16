"""Prepares media for upload. A request has only digests, and the server asks for missing bytes."""

import functools
import hashlib
import io
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from PIL import Image, ImageOps

from tandem.client import arrays
from tandem.client.inputs import Array, Content
from tandem_core.api import data_urls
from tandem_core.errors import InvalidMedia, InvalidRequest, naming_media_item
from tandem_core.v1.media_pb2 import Source

_URL = re.compile("https?://|file:/", re.IGNORECASE)
_DATA_URL = re.compile("data:[^,]{0,256},", re.IGNORECASE)
_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
_TIFF_MODES = {"CMYK", "I", "F", "I;16B"}
# File timestamps are coarse, so a file that changed very recently can change again and keep its
# timestamps. The digest of such a file is not cached.
_MIN_AGE_TO_CACHE_S = 2.5
_CACHED_DIGESTS = 1024
# Each upload holds about five copies of a chunk, and a job has 64 uploads at once.
_CHUNK_BYTES = 256 << 10

# Threads with the same file or PIL image get the same lock, so that it is hashed or loaded once.
_LOCKS = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True, slots=True)
class Upload:
    name: str
    source: Source
    open: Callable[[], BinaryIO]
    frame_sizes: Sequence[int] = ()

    def chunks(self) -> Iterator[bytes]:
        size = self.source.size_bytes
        with naming_media_item(self.name), _reading(), self.open() as file:
            for offset in range(0, size, _CHUNK_BYTES):
                wanted = min(_CHUNK_BYTES, size - offset)
                data = file.read(wanted)
                if len(data) < wanted:
                    raise InvalidMedia("The file became shorter while it was being sent.")
                yield data


def is_url(content: object) -> TypeGuard[str]:
    """Whether the gateway reads the content, so that there is nothing to upload."""
    return isinstance(content, str) and bool(_URL.match(content))


def is_data_url(content: object) -> TypeGuard[str]:
    return isinstance(content, str) and bool(_DATA_URL.match(content))


def is_path(content: object) -> TypeGuard["str | os.PathLike[str]"]:
    return isinstance(content, str | os.PathLike) and not (is_url(content) or is_data_url(content))


def upload_of(content: "Content | Sequence[Content]", name: str) -> Upload:
    with naming_media_item(name), _reading():
        if is_data_url(content):
            files = data_urls.decode(content)
            content = files if len(files) > 1 else files[0]
        if is_path(content):
            path = _regular_file(content)
            return Upload(name, _source_of_file(path), lambda: path.open("rb"))
        if isinstance(content, list | tuple) or (
            isinstance(content, Array) and arrays.is_video(content)
        ):
            frames = _frames_of(content)
            data, frame_sizes = b"".join(frames), [len(frame) for frame in frames]
        else:
            data, frame_sizes = _bytes_of(content), []
    source = Source(digest=hashlib.sha256(data).digest(), size_bytes=len(data))
    return Upload(name, source, lambda: io.BytesIO(data), frame_sizes)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidMedia(f"The file cannot be read: {cause}.") from error


def _regular_file(content: "str | os.PathLike[str]") -> Path:
    path = Path(content).absolute()
    # Opening a pipe can block forever, and a pipe cannot be read twice.
    if not stat.S_ISREG(path.stat().st_mode):
        raise InvalidMedia("It is a folder, a pipe or a device, and not a file.")
    return path


def _source_of_file(path: Path) -> Source:
    status = path.stat()
    if time.time() - status.st_ctime < _MIN_AGE_TO_CACHE_S:
        return _hash_file(path)
    with _LOCKS[hash(path) % len(_LOCKS)]:
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _hash_file_cached(path, version)


@functools.lru_cache(_CACHED_DIGESTS)
def _hash_file_cached(path: Path, version: object) -> Source:
    """`version` is only a part of the cache key."""
    return _hash_file(path)


def _hash_file(path: Path) -> Source:
    with path.open("rb") as file:
        return Source(digest=hashlib.file_digest(file, "sha256").digest(), size_bytes=file.tell())


def _frames_of(video: Any) -> list[bytes]:
    frames = []
    for number, frame in enumerate(video, 1):
        with naming_media_item(f"frame {number} of {len(video)}"):
            frames += data_urls.decode(frame) if is_data_url(frame) else [_bytes_of(frame)]
    return frames


def _bytes_of(content: object) -> bytes:
    match content:
        case bytes() | bytearray() | memoryview():
            return bytes(content)
        case str() | os.PathLike():
            return _regular_file(content).read_bytes()
        case Image.Image():
            return _encoded_losslessly(content)
        case Array():
            return _encoded_losslessly(arrays.image_of(content))
    raise InvalidRequest(
        f"Media must be a path, bytes, a PIL image or an array, not {type(content).__name__}."
    )


def _encoded_losslessly(image: Image.Image) -> bytes:
    with _LOCKS[id(image) % len(_LOCKS)]:
        upright = ImageOps.exif_transpose(image)
    if upright.mode not in _PNG_MODES | _TIFF_MODES:
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    buffer = io.BytesIO()
    upright.save(buffer, "PNG" if upright.mode in _PNG_MODES else "TIFF", compress_level=1)
    return buffer.getvalue()
