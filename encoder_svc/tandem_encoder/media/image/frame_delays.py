"""Reads how long each frame of an animation is shown, without decoding it.

Pillow gives a frame's delay only after it has decoded all the earlier frames.
"""

import struct
from collections.abc import Iterator

from PIL import ImageSequence

from tandem_encoder.media.image import headers, truncation
from tandem_encoder.media.image.opener import OpenImage


def delays_s(image: OpenImage) -> list[float]:
    """One delay for each whole frame. A still image has at most one, even with several pages."""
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
    whole: list[float] = []
    try:
        for delay in delays:
            # Browsers show a frame of 10 ms or less for 100 ms, and files rely on that.
            whole.append(delay if delay > 0.01 else 0.1)
    except EOFError:
        if image.format == "GIF" and not whole:
            return []  # It is read as a still, if enough of it is there.
        declared = getattr(image.pillow, "n_frames", 0) if image.format == "PNG" else 0
        if len(whole) < max(2, declared / 2):  # A GIF does not say how many frames it has.
            raise
        image.damage.append(truncation.animation_warning(len(whole)))
    return whole


def _gif_delays(data: bytes) -> Iterator[float]:
    def palette_length(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    def after_blocks(offset: int) -> int:
        while offset < len(data) and data[offset]:
            offset += data[offset] + 1
        if offset >= len(data):
            raise EOFError("it ends in the middle of a frame")
        return offset + 1

    offset, delay, count = 13 + palette_length(data[10]), 0, 0
    while (introducer := data[offset : offset + 1]) not in (b";", b""):
        if introducer == b"!":
            if data.startswith(b"!\xf9", offset) and not data.startswith(b"\0", offset + 2):
                delay = int.from_bytes(data[offset + 4 : offset + 6], "little")
            offset = after_blocks(offset + 2)
        elif introducer == b",":
            flags = int.from_bytes(data[offset + 9 : offset + 10])
            offset = after_blocks(offset + 11 + palette_length(flags))
            yield delay / 100
            delay, count = 0, count + 1
        else:
            offset += 1  # Padding, which decoders skip too.
    if not introducer and count > 1:
        raise EOFError("it has no end marker")


def _png_delays(data: bytes) -> Iterator[float]:
    offset, name, delay = 8, b"", None
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", data[offset : offset + 8].ljust(8))
        if name != b"IEND" and offset + 12 + length > len(data):
            raise EOFError("it ends in the middle of a frame")
        if name in (b"fcTL", b"IEND") and delay is not None:
            yield delay  # Only now is that frame known to be whole.
        if name == b"fcTL":
            numerator, denominator = struct.unpack_from(">HH", data, offset + 28)
            delay = numerator / (denominator or 100)
        offset += 12 + length


def _webp_delays(data: bytes) -> Iterator[float]:
    for name, start, _ in headers.webp_chunks(data):
        if name == b"ANMF":
            yield int.from_bytes(data[start + 20 : start + 23], "little") / 1000


def _decoded_delays(image: OpenImage) -> Iterator[float]:
    for frame in ImageSequence.Iterator(image.pillow):
        frame.load()
        yield frame.info["duration"] / 1000
