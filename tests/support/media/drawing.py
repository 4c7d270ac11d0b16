"""Draws the files that the media tests read, and reads them back as the encoder does."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tandem_encoder.media.reader import probe, probe_item, read_frames
from tandem_encoder.media.types import FrameOptions, MediaFile, MediaLimits

WHITE = (255, 255, 255)
SIZE = (96, 64)
_BARS = 12


def numbered(number=0, size=SIZE):
    """A picture with `number` in binary along its bottom half. Any rotation or flip changes it."""
    picture = Image.new("RGB", SIZE, (40, 60, 190))
    picture.paste((210, 50, 40), (0, 0, 32, 32))
    picture.paste((60, 170, 70), (32, 0, 64, 32))
    for bar in range(_BARS):
        level = 235 if number >> bar & 1 else 20
        picture.paste((level,) * 3, (8 * bar, 32, 8 * bar + 8, 64))
    return picture.resize(size, Image.Resampling.NEAREST)


def number_on(picture):
    grey = picture.convert("L").resize(SIZE)
    return sum((grey.getpixel((8 * bar + 4, 48)) > 128) << bar for bar in range(_BARS))


def distance(picture, other):
    """The mean pixel difference: under 8 after lossy coding, over 30 after a wrong rotation."""
    assert picture.size == other.size
    return np.abs(np.asarray(picture, int) - np.asarray(other, int)).mean()


def encoded(picture, format_name, **options):
    buffer = io.BytesIO()
    picture.save(buffer, format_name, **options)
    return buffer.getvalue()


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def with_png_chunk(png, name, body):
    """Puts the chunk after the header."""
    return png[:33] + png_chunk(name, body) + png[33:]


def film(
    pictures,
    container="mp4",
    codec="libx264",
    *,
    rate=10,
    ticks=None,
    pix_fmt="yuv420p",
    options=None,
    muxing=None,
    prepare=lambda stream: None,
):
    """Encodes a video. `pictures` can be a count. `ticks` are frame times, in 1/`rate` seconds."""
    if isinstance(pictures, int):
        pictures = [numbered(number) for number in range(pictures)]
    buffer = io.BytesIO()
    with av.open(buffer, "w", container, container_options=muxing or {}) as output:
        stream = output.add_stream(codec, rate, {"g": "10"} | (options or {}))
        stream.codec_context.width, stream.codec_context.height = pictures[0].size
        stream.codec_context.pix_fmt = pix_fmt
        stream.codec_context.thread_count = 1
        prepare(stream)
        for tick, picture in zip(ticks or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(
                np.asarray(picture), "rgba" if picture.mode == "RGBA" else "rgb24"
            )
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return buffer.getvalue()


def remuxed(data, container, edit):
    """Copies a video's packets into `container`, after `edit` has changed the list of them."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return buffer.getvalue()


class Upload:
    """Bytes, or a list of already sampled frames, in a file with no suffix."""

    def __init__(self, path, data):
        frames = data if isinstance(data, list) else []
        path.write_bytes(b"".join(frames) if frames else data)
        self.file = MediaFile(path, tuple(map(len, frames)))

    def probe(self, kind=None, limits=None, **options):
        return probe(self.file, kind, FrameOptions(**options), limits or MediaLimits())

    def probe_pages(self, pages="", kind=None, limits=None):
        return probe_item(self.file, kind, FrameOptions(), pages, limits or MediaLimits())

    def pages(self, pages="", **options):
        return [self.read(probed)[0] for probed in self.probe_pages(pages, **options)]

    def read(self, probed, frames=None, background=WHITE):
        frames = frames or probed.frames
        pictures = list(read_frames(self.file, probed, frames, background))
        expected = [("RGB", (probed.width, probed.height))] * len(frames)
        assert [(picture.mode, picture.size) for picture in pictures] == expected
        return pictures

    def pictures(self, background=WHITE, **options):
        return self.read(self.probe(**options), background=background)

    def picture(self, **options):
        return self.pictures(**options)[0]

    def numbers(self, **options):
        return [number_on(picture) for picture in self.pictures(**options)]

    def times(self, **options):
        return [frame.time_s for frame in self.probe(**options).frames]
