"""Finds the pages of a TIFF. Its other directories hold thumbnails and masks."""

from dataclasses import dataclass
from typing import BinaryIO

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from tandem_core.errors import MediaTooLarge

_MAX_DIRECTORIES = 10_000  # Pillow's time to reach one grows with the square of its index.
_THUMBNAIL_OR_MASK = 0b101  # Bits of NewSubfileType.


@dataclass(frozen=True, slots=True)
class Pages:
    directories: tuple[int, ...] = (0,)  # The index of each page's directory.
    warnings: tuple[str, ...] = ()


def find_pages(stream: BinaryIO) -> Pages:
    stream.seek(0)
    header = stream.read(16)
    directory = ImageFileDirectory_v2(header if header[2:3] == b"+" else header[:8])
    visited: set[int] = set()
    found: list[int] = []
    warnings = []
    while directory.next and directory.next not in visited:
        if len(visited) == _MAX_DIRECTORIES:
            raise MediaTooLarge(f"The TIFF has over {_MAX_DIRECTORIES:,} pages. Split it.")
        visited.add(directory.next)
        if not _load_next(directory, stream):
            warnings.append(
                f"The TIFF is truncated or damaged after page {len(found)}. Any later page is lost."
            )
            break
        kind = directory.get(Tag.NewSubfileType)
        if not (isinstance(kind, int) and kind & _THUMBNAIL_OR_MASK):
            found.append(len(visited) - 1)
    if not found:
        warning = "Only the file's preview is read. If it is a raw photo, export it as a JPEG."
        return Pages(warnings=(warning,))
    return Pages(tuple(found), tuple(warnings))


def _load_next(directory: ImageFileDirectory_v2, stream: BinaryIO) -> bool:
    try:
        stream.seek(directory.next)
        directory.load(stream)
    except (OSError, OverflowError, ValueError):
        return False
    return Tag.ImageWidth in directory
