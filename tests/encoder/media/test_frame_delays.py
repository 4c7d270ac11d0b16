"""Delays that are read from the headers are those that Pillow finds by decoding every frame."""

import io
import random
import zlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.image.frame_delays import delays_s
from tandem_encoder.media.image.opener import open_image
from tandem_encoder.media.types import MediaLimits
from tests.support.media.drawing import encoded, numbered

# Metadata and bytes after the end of the file may look like a frame's header.
LOOKALIKES = [b"!\xf9\x04", b",", b";", b"\0", b"fcTL", b"IEND", b"ANMF\x10\0\0\0"]
NOISE = st.lists(st.sampled_from(LOOKALIKES) | st.binary(max_size=3), max_size=8).map(b"".join)
METADATA = {"GIF": "comment", "PNG": "exif", "WEBP": "xmp"}


def decoded_delays_s(data):
    delays_ms = []
    for frame in ImageSequence.Iterator(Image.open(io.BytesIO(data))):
        frame.load()
        delays_ms.append(frame.info.get("duration", 0))
    return [delay / 1000 if delay > 10 else 0.1 for delay in delays_ms]


@pytest.mark.parametrize("format_name", METADATA)
@settings(max_examples=50)
@given(
    st.lists(st.integers(0, 30) | st.integers(0, 65_535), min_size=2, max_size=5),
    st.integers(1, 40),
    st.randoms(use_true_random=True),
    NOISE,
    NOISE,
)
@example([20, 30], 4, random.Random(0), b"", b"ANMF\x10\0\0\0")
def test_any_animation(format_name, delays_ms, width, rng, metadata, trailer):
    first, *rest = (Image.frombytes("RGB", (width, 3), rng.randbytes(9 * width)) for _ in delays_ms)
    options = {"duration": delays_ms, METADATA[format_name]: metadata}
    data = encoded(first, format_name, save_all=True, append_images=rest, **options)
    with open_image(io.BytesIO(data + trailer), MediaLimits()) as image:
        assert delays_s(image) == pytest.approx(decoded_delays_s(data), rel=1e-12)


def three_frames(format_name):
    frames = {"append_images": [numbered(1), numbered(2)], "duration": [200, 300, 400]}
    return encoded(numbered(), format_name, save_all=True, lossless=True, **frames)


def test_an_empty_control_block_in_a_gif_gives_no_delay(upload):
    data = three_frames("GIF")
    start = data.index(b"!\xf9\x04")
    emptied = data[:start] + b"!\xf9\0\x01\x07\0" + data[start + 8 :]
    assert upload(emptied).times() == [0, 0.1, 0.4]


@pytest.mark.parametrize(("format_name", "chunk"), [("PNG", b"fdAT"), ("WEBP", b"VP8L")])
def test_a_frame_with_a_delay_and_no_pixels_is_not_dropped_in_silence(upload, format_name, chunk):
    data = bytearray(three_frames(format_name))
    start = data.rindex(chunk)
    data[start + 3] = ord("x")
    if format_name == "PNG":
        end = start + 4 + int.from_bytes(data[start - 4 : start])
        data[end : end + 4] = zlib.crc32(data[start:end]).to_bytes(4)
    with pytest.raises(InvalidMedia, match="damaged"):
        upload(bytes(data)).pictures(num_frames=-1)
