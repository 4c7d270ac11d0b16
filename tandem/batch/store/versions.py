"""Records which version of its files a line saw, and finds the lines whose files have changed."""

import hashlib
from collections.abc import Sequence
from typing import Any

from tandem.batch.files.storage import Storage
from tandem.batch.files.types import FileRef, LocalFile, Stat
from tandem.batch.store.row_status import Line, RowStatus
from tandem.client.sources import upload_of
from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidMedia

Version = dict[str, Any]  # An element of `tandem.files`.


def version_of(file: LocalFile) -> Version:
    source = upload_of(file.path, file.name).source  # The client caches this for its upload.
    return {"size": source.size_bytes, "tag": file.stat.tag, "sha256": source.digest.hex()}


def look_unchanged(status: RowStatus, stats: Sequence[Stat]) -> bool:
    """This reads no file. A copy of a file has another tag, so false does not mean a change."""
    seen = [(version["size"], version["tag"]) for version in status.files]
    return not seen or seen == [(stat.size, stat.tag) for stat in stats]


def find_outdated(
    status: RowStatus, refs: Sequence[FileRef], stats: Sequence[Stat], storage: Storage
) -> list[Line]:
    # Such files are in a shard that must be read in order, and these checks come in any order.
    if len(stats) == len(status.files):
        pairs = zip(stats, status.files, strict=True)
        same = [stat.tag == version["sha256"] for stat, version in pairs if stat.is_hash]
        if len(same) == len(stats) or not all(same):
            return [] if all(same) else status.lines
    lease = storage.lease(refs)
    try:
        return outdated_lines(status, lease.files())
    finally:
        lease.release()


def outdated_lines(status: RowStatus, files: Sequence[LocalFile]) -> list[Line]:
    seen = status.files
    if look_unchanged(status, [file.stat for file in files]):
        return []
    if len(seen) != len(files):
        return status.lines
    pairs = list(zip(files, seen, strict=True))
    is_grown = any(file.stat.size > version["size"] for file, version in pairs)
    if (is_grown and not status.is_windowed) or not all(_starts_with(*pair) for pair in pairs):
        return status.lines
    # Bytes were appended. Only the last window had reached the old end.
    return [line for line in status.lines if is_grown and (line.is_last_window or line.is_error)]


def _starts_with(file: LocalFile, version: Version) -> bool:
    digest, left = hashlib.sha256(), version["size"]
    if file.stat.size < left:
        return False
    try:
        with file.path.open("rb") as stream:
            while chunk := stream.read(min(left, CHUNK_BYTES)):
                digest.update(chunk)
                left -= len(chunk)
    except OSError as error:
        raise InvalidMedia(f"{file.name} cannot be read: {error.strerror}.") from error
    return bool(digest.hexdigest() == version["sha256"])
