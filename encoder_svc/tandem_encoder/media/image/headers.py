"""Reads the parts of PNG, JPEG, WebP, HEIC and AVIF headers that Pillow does not show."""

import re
import struct
import zlib
from collections.abc import Iterator

_PNG_ESSENTIALS = (b"IHDR", b"PLTE", b"tRNS", b"acTL", b"fcTL")
_JPEG_SEGMENT = re.compile(rb"\xff[^\0\x01\xd0-\xd9\xff]")
_START_OF_SCAN = b"\xff\xda"


def png_chunk(data: bytes, wanted: bytes) -> bytes | None:
    """The body of a chunk that comes before the pixels."""
    chunks = (data[start + 8 : end - 4] for name, start, end in _png_chunks(data) if name == wanted)
    return next(chunks, None)


def without_damaged_chunks(data: bytes) -> bytes:
    """Drops a PNG's metadata that has a wrong checksum. Pillow would refuse the whole file."""
    kept, offset, view = [], 0, memoryview(data)
    for name, start, end in _png_chunks(data):
        is_intact = zlib.crc32(view[start + 4 : end - 4]) == int.from_bytes(view[end - 4 : end])
        if not is_intact and name not in _PNG_ESSENTIALS:
            kept.append(view[offset:start])
            offset = end
    return b"".join([*kept, view[offset:]]) if kept else data


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and end of each whole chunk before the pixels."""
    start = 8
    while (name := data[start + 4 : start + 8]).isalpha() and name != b"IDAT":
        end = start + 12 + int.from_bytes(data[start : start + 4])
        if end > len(data):
            return
        yield name, start, end
        start = end


def is_animated_webp(data: bytes) -> bool:
    return data[8:16] == b"WEBPVP8X" and bool(int.from_bytes(data[20:21]) & 0x02)


def webp_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and end of each whole chunk."""
    start, limit = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while start + 8 <= limit:
        name, length = struct.unpack_from("<4sI", data, start)
        end = start + 8 + length + length % 2
        if end > limit:
            return
        yield name, start, end
        start = end


def jpeg_scans(data: bytes) -> Iterator[int]:
    """The offset of each scan's marker. Those of a thumbnail in the metadata are skipped."""
    offset = 2
    while segment := _JPEG_SEGMENT.search(data, offset):
        if segment[0] == _START_OF_SCAN:
            yield segment.start()
        offset = segment.end() + int.from_bytes(data[segment.end() : segment.end() + 2])


def has_last_luma_scans(data: bytes, luma_id: int) -> bool:
    """Whether a progressive JPEG has begun the scans with the last bit of all its luma detail."""
    finished: set[int] = set()
    for offset in jpeg_scans(data):
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if end <= len(data) and data[offset + 5 : offset + 6] == bytes([luma_id]):
            first, last, bits = data[end - 3 : end]
            if not bits & 0xF:
                finished.update(range(first, last + 1))
    return finished.issuperset(range(1, 64))


def heif_properties(data: bytes) -> dict[bytes, bytes]:
    """The properties of a HEIC's or an AVIF's main picture. A colr box is named by its type.

    Other pictures, such as a gain map, have their own.
    """
    meta = _child(memoryview(data), b"meta")[4:]
    main, lists = int.from_bytes(_child(meta, b"pitm")[4:]), _child(meta, b"iprp")
    try:
        indices = _property_indices(_child(lists, b"ipma"), main)
    except (IndexError, struct.error):
        return {}
    found: dict[bytes, bytes] = {}
    for index, (name, body) in enumerate(_boxes(_child(lists, b"ipco")), 1):
        if index in indices:
            found |= {bytes(body[:4]): bytes(body[4:])} if name == b"colr" else {name: bytes(body)}
    return found


def has_track(data: bytes) -> bool:
    return bool(_child(memoryview(data), b"moov"))


def _property_indices(ipma: memoryview, item: int) -> set[int]:
    id_code = "I" if ipma[0] else "H"
    index_code, mask = ("H", 0x7FFF) if ipma[3] & 1 else ("B", 0x7F)
    offset = 8
    while offset < len(ipma):
        count = struct.unpack_from(f">{id_code}B", ipma, offset)[1]
        entry = struct.Struct(f">{id_code}x{count}{index_code}")
        owner, *indices = entry.unpack_from(ipma, offset)
        if owner == item:
            return {index & mask for index in indices}
        offset += entry.size
    return set()


def _child(parent: memoryview, wanted: bytes) -> memoryview:
    return next((body for name, body in _boxes(parent) if name == wanted), parent[:0])


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        (size, name), start = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, start = int.from_bytes(data[8:16]), 16
        size = max(start, size or len(data))
        yield name, data[start:size]
        data = data[size:]
