"""Decodes a part of a video. Times are seconds from its first frame, as they are on the server."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path
from typing import TypeAlias

import av
from av.container import InputContainer

from tandem_core.runtime import pyav
from tandem_core.runtime.video import decodable_tracks, track_rank

Packet: TypeAlias = "av.Packet[av.VideoStream]"

# These have no index, and their clock may restart or be missing, so seeks use byte offsets.
_STREAM_FORMATS = ("mpegts", "mpeg", "h264", "hevc", "mpegvideo", "m4v")
_SEEK_MARGIN_BYTES = 1 << 16  # A parser needs the end of one frame to find the next one's start.
_MAX_STEP_S = 10  # A longer step between two packets of a stream is a jump of its clock.
# From this rate on, the frames that others refer to are enough to see someone run past.
_HIGH_FPS = 20


class Unreadable(Exception):
    """The message says why."""


@contextmanager
def open_video(path: Path) -> Iterator[av.VideoStream]:
    # With no name and no protocol, a playlist cannot make FFmpeg read another file or a URL.
    options = {"protocol_whitelist": "none"}
    with (
        os.fdopen(os.open(path, os.O_RDONLY), "rb", buffering=0) as file,
        av.open(file, "r", container_options=options, **pyav.ACCEPT_ANY_TAGS) as container,
    ):
        videos = decodable_tracks(container)
        if not videos:
            raise Unreadable("The file has no video stream that can be read.")
        stream = max(videos, key=_rank)
        stream.codec_context.thread_count = 1
        yield stream


def frames_from(
    path: Path, stream: av.VideoStream, start_s: float
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Yields frames with their times, from the last keyframe at or before `start_s`."""
    container, time_base = stream.container, float(stream.time_base or 0)
    assert isinstance(container, InputContainer)
    origin = 0
    if container.format.name in _STREAM_FORMATS:
        packets = _seek_by_offset(path, container, stream, start_s)
    else:
        origin = stream.start_time or 0
        if start_s > 0:
            container.seek(origin + math.floor(start_s / time_base), stream=stream)
        packets = _packets(container, stream)
    if (stream.average_rate or 0) >= _HIGH_FPS:
        stream.codec_context.skip_frame = "NONREF"
    for frame in _decode(stream, packets):
        if frame.pts is None:
            raise Unreadable("The video's frames have no times.")
        yield round((frame.pts - origin) * time_base, 6), frame


def _rank(stream: av.VideoStream) -> tuple[bool, bool, int]:
    is_clip = not 0 < stream.frames <= 4  # A motion photo has a larger track of stills.
    return is_clip, *track_rank(stream)


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[Packet]:
    return (packet for packet in pyav.demux(container, stream) if packet.size)


def _decode(stream: av.VideoStream, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        yield from stream.decode(packet)
    yield from stream.decode(None)


def _seek_by_offset(
    path: Path, container: InputContainer, stream: av.VideoStream, start_s: float
) -> Iterator[Packet]:
    status = path.stat()
    keyframes = _keyframes(path, status.st_size, status.st_mtime_ns)
    if not keyframes:
        raise Unreadable("The video has no keyframe.")
    start = start_s / float(stream.time_base or 1)
    pts, offset = keyframes[max(bisect_right(keyframes, (start, math.inf)) - 1, 0)]
    if offset > _SEEK_MARGIN_BYTES:
        container.seek(offset - _SEEK_MARGIN_BYTES, unsupported_byte_offset=True)
    packets = _packets(container, stream)
    return _retimed(dropwhile(lambda p: p.pos != offset or not p.is_keyframe, packets), pts)


@lru_cache(maxsize=8)
def _keyframes(path: Path, size: int, mtime_ns: int) -> list[tuple[int, int]]:
    """The time and the byte offset of each. The file's size and age only key the cache."""
    with open_video(path) as stream:
        assert isinstance(stream.container, InputContainer)
        packets = dropwhile(lambda p: not p.is_keyframe, _packets(stream.container, stream))
        return [
            (packet.pts or 0, packet.pos)
            for packet in _retimed(packets, 0)
            if packet.is_keyframe and packet.pos is not None
        ]


def _retimed(packets: Iterable[Packet], first_pts: int) -> Iterator[Packet]:
    """Puts the packets on a clock that starts at `first_pts` and has no jumps."""
    clock = last_dts = None
    for packet in packets:
        dts, pts = packet.dts, packet.pts
        delay = 0 if dts is None or pts is None else pts - dts
        step = 0 if dts is None or last_dts is None else dts - last_dts
        if not 0 < step * (packet.time_base or 0) <= _MAX_STEP_S:
            step = packet.duration or 0
        clock = first_pts - delay if clock is None else clock + step
        packet.dts, packet.pts, last_dts = clock, clock + delay, dts
        yield packet
