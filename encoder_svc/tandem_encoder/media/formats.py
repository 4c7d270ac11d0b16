"""Detects a file's format from its first bytes, and detects truncated files."""

import io
import re
import struct
from collections import deque
from collections.abc import Iterator
from typing import BinaryIO

from tandem_core.errors import InvalidMedia

SUPPORTED_IMAGES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF"

# The keys are Pillow's format names. AVIF comes before HEIF, because it can have HEIF's brand.
_IMAGE_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
}
_COMMON_MISTAKES = {
    "an SVG drawing": rb"(?i)\s*(<\?xml.*)?<svg",
    "an HTML page": rb"(?i)\s*<(!doctype html|html|head|body)",
    "JSON text": rb"\s*\{\s*\"",
    "a playlist": rb"#EXTM3U|ffconcat",
    "sound with no video": rb"ID3|fLaC|RIFF....WAVE|\xff[\xf1\xf3\xf9\xfb]",
}
_MJPEG_SEARCH_BYTES = 16 << 20
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
# A segment of unknown size that starts with padding: the writer meant to come back, and did not.
_UNFINISHED_MATROSKA = rb"(?s)\x1a\x45\xdf\xa3.{0,99}\x18\x53\x80\x67\x01\xff{7}\xec"
_FLV_TAG_HEADER_BYTES = 11
_FLV_TAG_TYPES = (b"\x08", b"\x09", b"\x12")  # Sound, video and metadata.
_OGG_HEADER_BYTES, _OGG_LAST_PAGE = 27, 4
_TAIL_BYTES = 1 << 17  # Twice the largest Ogg page.
_NUT_MAGIC, _NUT_INDEX = b"nut/multimedia", b"NX\xdd\x67\x2f\x23\xe6\x4e"
_INDEXED_VIDEOS = (
    rb"....(ftyp|moov|mdat)|RIFF....AVI ",
    *(_MATROSKA_MAGIC, _NUT_MAGIC),
    rb"\xb7\xd8\x00\x20\x37\x49\xda\x11",  # WTV.
)
_ESSENTIAL_BOXES = (b"mdat", b"moov", b"moof", b"meta")


def image_format(stream: BinaryIO) -> str | None:
    return _first_match(_IMAGE_SIGNATURES, stream)


def is_video(stream: BinaryIO, format_name: str) -> bool:
    """Whether a file that starts like an image has frames that only FFmpeg can read."""
    if format_name == "HEIF":
        # A second ftyp box starts the video that a phone has appended to a photo.
        names = [name for name, _ in _boxes(stream) if name in (b"ftyp", b"moov")]
        return names[1:2] == [b"moov"]
    if format_name != "JPEG":
        return False
    stream.seek(0)
    start = stream.read(_MJPEG_SEARCH_BYTES)
    # A photo can contain extra JPEGs too. But it has only a few, or it lists them in an MPF index.
    joins = len(re.findall(rb"\xff\xd9[\0\r\n]{0,4096}+\xff\xd8\xff", start))
    return joins >= 3 and b"MPF\0" not in start


def unreadable_error(stream: BinaryIO) -> InvalidMedia:
    """The error for a file that is not an image and that FFmpeg could not open."""
    if re.match(b"|".join(_INDEXED_VIDEOS), _head(stream), re.S):
        return InvalidMedia("The video is truncated or damaged: its index is missing or unusable.")
    mistake = _first_match(_COMMON_MISTAKES, stream)
    looks_like = f"{mistake}, " if mistake else ""
    return InvalidMedia(
        f"The file is {looks_like}not a supported image "
        f"({SUPPORTED_IMAGES}), PDF or video (MP4, MOV, MKV, WebM, AVI, MPEG-TS and the like)."
    )


def check_complete(stream: BinaryIO, enough: float = 1) -> bool:
    """Refuses a file with under `enough` of its declared bytes. Returns whether it has them all."""
    length = stream.seek(0, io.SEEK_END)
    if length == 0:
        raise InvalidMedia("The file is empty (0 bytes).")
    declared = _declared_length(stream)
    if length < declared * enough:
        raise InvalidMedia(
            f"The file is truncated: it has {length:,} of at least {declared:,} bytes."
        )
    return length >= declared


def padded(data: bytes) -> bytes:
    """Gives a WebP, HEIC or AVIF its declared length, because their decoders refuse less."""
    length = _declared_length(io.BytesIO(data))
    return data.ljust(length + 8 * data.startswith(b"RIFF"), b"\0")


def is_cut_video(stream: BinaryIO) -> bool:
    """FFmpeg would play the part that is there, with no error. Raises if most is missing."""
    head = _head(stream)
    if head.startswith(b"FLV"):
        return not _ends_with_flv_tag(stream)
    if head.startswith(b"OggS"):
        return not _has_last_ogg_page(_tail(stream))
    if head.startswith(_NUT_MAGIC):  # Its index comes last, and grows with the file.
        return _NUT_INDEX not in _tail(stream, 16 * _TAIL_BYTES)
    return not check_complete(stream, 0.5) or bool(re.match(_UNFINISHED_MATROSKA, head))


def usable_length(stream: BinaryIO) -> int | None:
    """For an MP4 that ends inside a fragment's header, that header's offset. For NUT, all of it."""
    if _head(stream).startswith(_NUT_MAGIC):
        return stream.seek(0, io.SEEK_END)
    boxes = deque(_boxes(stream), 2)
    is_cut = len(boxes) == 2 and boxes[1][0] == b"moof"
    return boxes[0][1] if is_cut else None


def _ends_with_flv_tag(stream: BinaryIO) -> bool:
    """Each tag is followed by its own length, which some writers leave at zero."""
    tail = _tail(stream, 512)
    start = stream.tell() - len(tail)
    for end in range(len(tail), 3, -1):
        length = int.from_bytes(tail[end - 4 : end])
        stream.seek(max(start + end - 4 - length, 0))
        if length == _FLV_TAG_HEADER_BYTES + int.from_bytes(stream.read(4)[1:]):
            return not tail.startswith(_FLV_TAG_TYPES, end)  # Other bytes after a tag are stray.
    return tail.endswith(bytes(4))


def _has_last_ogg_page(tail: bytes) -> bool:
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES or not page[5] & _OGG_LAST_PAGE:
        return False
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) >= body + sum(page[_OGG_HEADER_BYTES:body])


def _tail(stream: BinaryIO, size: int = _TAIL_BYTES) -> bytes:
    stream.seek(max(stream.seek(0, io.SEEK_END) - size, 0))
    return stream.read()


def _head(stream: BinaryIO) -> bytes:
    stream.seek(0)
    return stream.read(512)


def _first_match(signatures: dict[str, bytes], stream: BinaryIO) -> str | None:
    head = _head(stream)
    return next((name for name, start in signatures.items() if re.match(start, head, re.S)), None)


def _declared_length(stream: BinaryIO) -> int:
    """The length in the file's headers. Zero if they have none, as in a file written to a pipe."""
    head = _head(stream)
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        # The size should exclude this 8-byte header, but some writers include it. So add nothing.
        return size if size < 0x7FFFFFFF else 0
    if head.startswith(_MATROSKA_MAGIC):
        return _matroska_length(head)
    if head[4:8] == b"ftyp":
        return _boxes_length(stream)
    return 0


def _matroska_length(head: bytes) -> int:
    before, segment_id, rest = head.partition(b"\x18\x53\x80\x67")
    if not rest:
        return 0
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(rest[:width]) & unknown
    return 0 if size == unknown else len(before) + len(segment_id) + width + size


def _boxes_length(stream: BinaryIO) -> int:
    """The end of the last essential box of an MP4 or HEIF file. Phones append data after it."""
    # An mdat box must follow a moof.
    ends = (end + 8 * (name == b"moof") for name, end in _boxes(stream) if name in _ESSENTIAL_BOXES)
    return max(ends, default=0)


def _boxes(stream: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """The name and the declared end of each top-level box."""
    offset, length = 0, stream.seek(0, io.SEEK_END)
    while offset + 8 <= length:
        stream.seek(offset)
        size, name, large_size = struct.unpack(">I4sQ", stream.read(16).ljust(16, b"\0"))
        size = large_size if size == 1 else size
        if size < 8:
            return
        offset += size
        yield name, offset
