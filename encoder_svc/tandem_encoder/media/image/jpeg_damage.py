"""Finds damage inside a JPEG without decoding it. libjpeg conceals it, and Pillow says nothing."""

import re
from collections.abc import Iterator

_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd7\xff]")
_HUFFMAN_TABLES, _START_OF_SCAN = 0xC4, 0xDA
_PROGRESSIVE_OR_RARE = (0xC2, 0xC3, 0xC9, 0xCA)  # Kinds of frame: also lossless and arithmetic.
_ENDS = (0xD8, 0xD9)  # The next picture's start, and this one's end.
_AFTER_A_SCAN = (*_ENDS, _HUFFMAN_TABLES, 0xCC, *range(0xDA, 0xDE), *range(0xE0, 0xF0), 0xFE)
_RUN_OF_ZEROS = bytes(64)
_ZEROS = re.compile(rb"\0*")
_END_OF_BLOCK = b"\0"


def warnings_of(data: bytes) -> list[str]:
    offset = next(_damaged_places(data), None)
    if offset is None:
        return []
    return [
        f"The JPEG is damaged at byte {offset:,} of {len(data):,}. "
        "The picture may be grey or wrong from there on."
    ]


def _damaged_places(data: bytes) -> Iterator[int]:
    """Foreign bytes soon form a marker that cannot be there. A lost sector leaves zeros."""
    offset, previous, zeros_are_valid = 2, 0, False
    while previous not in _ENDS and (marker := _MARKER.search(data, offset)):
        code, start = marker[0][1], marker.end()
        if previous == _START_OF_SCAN:
            zeros = -1 if zeros_are_valid else data.find(_RUN_OF_ZEROS, offset, start)
            # Some cameras pad with zeros before a marker.
            if zeros >= 0 and (run := _ZEROS.match(data, zeros)) and data[run.end()] != 0xFF:
                yield zeros
            if code not in _AFTER_A_SCAN:
                yield marker.start()
            zeros_are_valid = True  # A later scan may hold only flat chroma, which is zeros.
        offset, previous = start + int.from_bytes(data[start : start + 2]), code
        zeros_are_valid |= code in _PROGRESSIVE_OR_RARE
        if code == _HUFFMAN_TABLES:
            zeros_are_valid |= _codes_flat_blocks_as_zeros(data[start + 2 : offset])


def _codes_flat_blocks_as_zeros(tables: bytes) -> bool:
    """Whether the first code in the table for luma detail ends a block."""
    while len(tables) > 17:
        if tables[0] == 0x10:
            return tables[17:18] == _END_OF_BLOCK
        tables = tables[17 + sum(tables[1:17]) :]
    return False
