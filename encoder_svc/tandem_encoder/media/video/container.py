"""Opens a video with FFmpeg, which is not allowed to read any other file or URL."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import av
from av.codec.context import ThreadType
from av.container import InputContainer
from av.stream import Discard, Disposition

from tandem_core.errors import InvalidMedia
from tandem_encoder.media import formats
from tandem_encoder.media.types import SeekPoint

Packet: TypeAlias = "av.Packet[av.VideoStream]"

_BARE_FORMATS = ("h264", "hevc", "mpegvideo", "m4v")
# These have no index and their clock may restart, so seeks use byte offsets.
_STREAM_FORMATS = ("mpegts", "mpeg", *_BARE_FORMATS)
_FILE_FORMATS = ("mov", "matroska", "avi", "flv", "asf", "ogg", "mxf", "nut", "ivf", "dv", "rm")
# Seek this far before a packet. A parser needs the end of one frame to find the next one's start.
_SEEK_MARGIN_BYTES = 1 << 16
_RESTRICTIONS = {
    "format_whitelist": ",".join((*_STREAM_FORMATS, *_FILE_FORMATS, "yuv4mpegpipe", "obu")),
    "protocol_whitelist": "none",
}
# Before version 19, PyAV refuses a file whose tags are not UTF-8, unless it is given this option.
# Version 19 accepts such a file, and no longer has the option.
ACCEPT_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)


class Container:
    """One reading position in a file's main video stream."""

    def __init__(self, path: Path, threads: int = 1, probe_codec: bool = True) -> None:
        self._threads = threads
        self._options = _RESTRICTIONS
        if not probe_codec:
            # With no codec allowed, FFmpeg decodes nothing as it opens the file. It uses headers.
            self._options = _RESTRICTIONS | {"codec_whitelist": "none"}
        # Open by descriptor, so FFmpeg cannot guess a format from the name or put it in an error.
        self._file: BinaryIO = os.fdopen(os.open(path, os.O_RDONLY), "rb", buffering=0)
        try:
            self._open()
        except BaseException:
            self._file.close()
            raise
        format_name = self._input.format.name
        self.is_stream = format_name in _STREAM_FORMATS
        # For these formats FFmpeg guesses each pts, and its guesses change after a seek.
        self.stores_display_times = format_name not in ("avi", "asf", *_BARE_FORMATS)
        is_mp4 = format_name.startswith("mov")
        self.headers_suffice = is_mp4 and self.stream.codec_context.name in ("h264", "hevc")
        # MPEG-TS packets have a fixed size. A partial one is the only sign of truncation.
        has_partial_packet = all(path.stat().st_size % size for size in (188, 192, 204))
        self.stops_mid_frame = format_name == "mpegts" and has_partial_packet

    def close(self) -> None:
        self._input.close()
        self._file.close()

    def packets(self) -> Iterator[Packet]:
        # An empty packet means "repeat the last picture", but a decoder reads it as end of stream.
        return (packet for packet in self._input.demux(self.stream) if packet.size)

    def packets_from(self, point: SeekPoint) -> Iterator[Packet]:
        """Yields packets from `point` on. If the seek misses it, scans from the file's start."""
        packets = self.packets()
        first = _find(point, packets) if self._seek(point) else None
        if first is None:
            self._input.close()
            self._open()
            packets = self.packets()
            first = next((packet for packet in packets if _is_at(packet, point)), None)
        if first is None:
            raise InvalidMedia("The video is damaged: a keyframe cannot be found again.")
        self.stream.codec_context.skip_frame = "DEFAULT"
        yield first
        yield from packets

    def decode(self, packets: Iterable[Packet]) -> Iterator[av.VideoFrame]:
        for packet in packets:
            yield from self.stream.decode(packet)
        yield from self.stream.decode(None)

    def _open(self) -> None:
        self._file.seek(0)
        try:
            self._input = av.open(
                self._file, "r", container_options=self._options, **ACCEPT_ANY_TAGS
            )
        except (av.FFmpegError, OSError) as error:
            raise formats.unreadable_error(self._file) from error
        self.stream = _main_video(self._input)
        self.stream.codec_context.thread_type = ThreadType.AUTO
        self.stream.codec_context.thread_count = self._threads
        for other in self._input.streams:
            if other is not self.stream:
                other.discard = Discard.all

    def _seek(self, point: SeekPoint) -> bool:
        try:
            if self.is_stream and point.offset is not None:
                offset = max(point.offset - _SEEK_MARGIN_BYTES, 0)
                self._input.seek(offset, unsupported_byte_offset=True)
            elif point.timestamp is not None:
                self._input.seek(point.timestamp, stream=self.stream)
            else:
                return False
        except av.FFmpegError:
            return False
        return True


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise InvalidMedia(f"The video is truncated or damaged: {error.strerror}.") from error


def _find(point: SeekPoint, packets: Iterator[Packet]) -> "Packet | None":
    for packet in packets:
        if _is_at(packet, point):
            return packet
        if (packet.pos or 0) > (point.offset or 0):
            break
    return None


def _is_at(packet: Packet, point: SeekPoint) -> bool:
    # An edit list can play the same bytes twice, so the time has to match as well.
    on_time = point.timestamp in (None, packet.pts, packet.dts)
    return on_time and (packet.pos, packet.size) == (point.offset, point.size)


def _main_video(source: InputContainer) -> av.VideoStream:
    artwork = Disposition.attached_pic | Disposition.timed_thumbnails
    videos = [stream for stream in source.streams.video if not stream.disposition & artwork]
    if not videos:
        sound = ", only sound" if source.streams.audio else ""
        raise InvalidMedia(f"The file has no video stream{sound}.")
    decodable = [stream for stream in videos if stream.codec_context is not None]
    if not decodable:
        raise InvalidMedia("The video's codec is not supported. Convert it to H.264.")
    return max(decodable, key=_rank)


def _rank(stream: av.VideoStream) -> tuple[bool, int]:
    codec = stream.codec_context
    return Disposition.default in stream.disposition, codec.width * codec.height
