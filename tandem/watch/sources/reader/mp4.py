"""Tells from its boxes whether an MP4 file can be read yet."""

import os
from typing import BinaryIO, Literal


def layout_of(file: BinaryIO) -> Literal["unfinished", "whole", "stream"]:
    """A plain MP4 is "unfinished" and then "whole". A "stream" can be read while it grows."""
    size, offset, seen = os.fstat(file.fileno()).st_size, 0, set()
    while len(header := os.pread(file.fileno(), 16, offset)) >= 8:
        length, name = int.from_bytes(header[:4]), header[4:8]
        if name == b"moof" or not (offset or name in (b"ftyp", b"moov", b"mdat", b"wide", b"free")):
            return "stream"
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8 or offset + length > size:
            break
        if name == b"moov" and b"mvex" in os.pread(file.fileno(), min(length, 1 << 16), offset):
            return "stream" if b"mdat" in seen or offset + length < size else "unfinished"
        offset += length
        seen.add(name)
    return "whole" if seen >= {b"moov", b"mdat"} else "unfinished"
