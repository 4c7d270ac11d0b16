"""Reads how long each frame of an animation is shown, without decoding it.

Pillow gives a frame's delay only after it has decoded all the earlier frames.
"""

import struct
from collections.abc import Iterator

from PIL import ImageSequence

from tandem_encoder.media.image.opener import OpenImage


def delays_s(image: OpenImage) -> list[float]:
    """One delay for each frame. A still image has at most one, even if it has several pages."""
    match image.format:
        case "GIF":
            delays = _gif_delays(image.data)
        case "PNG" if getattr(image.pillow, "is_animated", False):
            delays = _png_delays(image.data)
        case "WEBP":
            delays = _webp_delays(image.data)
        case "AVIF" if getattr(image.pillow, "is_animated", False):
            delays = _decoded_delays(image)
        case _:
            return []
    # Browsers show a frame of 10 ms or less for 100 ms, and files rely on that.
    return [delay if delay > 0.01 else 0.1 for delay in delays]


def _gif_delays(data: bytes) -> Iterator[float]:
    def palette_length(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    def after_blocks(offset: int) -> int:
        while offset < len(data) and data[offset]:
            offset += data[offset] + 1
        if offset >= len(data):
            raise EOFError("it ends in the middle of a frame")
        return offset + 1

    offset, delay = 13 + palette_length(data[10]), 0
    while (introducer := data[offset : offset + 1]) not in (b";", b""):
        if introducer == b"!":
            if data.startswith(b"!\xf9", offset) and not data.startswith(b"\0", offset + 2):
                delay = int.from_bytes(data[offset + 4 : offset + 6], "little")
            offset = after_blocks(offset + 2)
        elif introducer == b",":
            flags = int.from_bytes(data[offset + 9 : offset + 10])
            offset = after_blocks(offset + 11 + palette_length(flags))
            yield delay / 100
            delay = 0
        else:
            offset += 1  # Padding, which decoders skip too.


def _png_delays(data: bytes) -> Iterator[float]:
    offset, name = 8, b""
    while name != b"IEND":
        if offset + 12 > len(data):
            raise EOFError("it ends in the middle of a frame")
        length, name = struct.unpack_from(">I4s", data, offset)
        if name == b"fcTL":
            numerator, denominator = struct.unpack_from(">HH", data, offset + 28)
            yield numerator / (denominator or 100)
        offset += 12 + length


def _webp_delays(data: bytes) -> Iterator[float]:
    offset, end = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while offset + 8 <= end:
        name, length = struct.unpack_from("<4sI", data, offset)
        if name == b"ANMF":
            yield int.from_bytes(data[offset + 20 : offset + 23], "little") / 1000
        offset += 8 + length + length % 2


def _decoded_delays(image: OpenImage) -> Iterator[float]:
    for frame in ImageSequence.Iterator(image.pillow):
        frame.load()
        yield frame.info["duration"] / 1000
