"""Opens a video with FFmpeg, which is not allowed to read any other file or URL."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import av
from av.codec.context import ThreadType
from av.stream import Discard

from tandem_core.errors import InvalidMedia
from tandem_core.runtime import pyav
from tandem_encoder.media import formats
from tandem_encoder.media.image.colour import is_hdr
from tandem_encoder.media.types import SeekPoint
from tandem_encoder.media.video.ffmpeg_log import captured_log
from tandem_encoder.media.video.tracks import TrackChoice, choose_track

Packet: TypeAlias = "av.Packet[av.VideoStream]"

_BARE_FORMATS = ("h264", "hevc", "mpegvideo", "m4v", "mjpeg", "vvc", "vc1", "h263", "av1")
# These have no index and their clock may restart, so seeks use byte offsets.
_STREAM_FORMATS = ("mpegts", "mpeg", *_BARE_FORMATS)
# These are streams too, from cameras and recorders. They can be read only from their start.
_RECORDER_FORMATS = (
    *("dhav", "hxvs", "ifv", "ingenient", "iv8", "lmlm4", "luodat", "lvf", "mpjpeg", "mxg", "nc"),
    *("sdr2", "nuv", "pva", "ty", "wtv"),
)
_FILE_FORMATS = (
    *("mov", "matroska", "avi", "flv", "live_flv", "asf", "ogg", "mxf", "gxf", "nut", "ivf", "dv"),
    *("rm", "yuv4mpegpipe", "obu"),
)
# Seek this far before a packet. A parser needs the end of one frame to find the next one's start.
_SEEK_MARGIN_BYTES = 1 << 16
_UNSPECIFIED = 2  # For each of the three colour tags.
_RESTRICTIONS = {
    "format_whitelist": ",".join((*_STREAM_FORMATS, *_RECORDER_FORMATS, *_FILE_FORMATS)),
    "protocol_whitelist": "none",
}


class Container:
    """One reading position in a file's video track. With no `track`, it chooses the main one."""

    def __init__(
        self, path: Path, threads: int = 1, probe_codec: bool = True, track: int | None = None
    ) -> None:
        self.size = path.stat().st_size
        self.has_read_error = False
        self._threads = threads
        self._options = _RESTRICTIONS
        if not probe_codec:
            # With no codec allowed, FFmpeg decodes nothing as it opens the file. It uses headers.
            self._options = _RESTRICTIONS | {"codec_whitelist": "none"}
        # Open by descriptor, so FFmpeg cannot guess a format from the name or put it in an error.
        self._file: BinaryIO = os.fdopen(os.open(path, os.O_RDONLY), "rb", buffering=0)
        try:
            self._open()
            self.choice = choose_track(self._input) if track is None else TrackChoice(track)
            if self.choice.has_read_packets:
                self._reopen()
            self._select_track()
        except BaseException as error:
            with self._file:
                if isinstance(error, InvalidMedia):
                    formats.check_complete(self._file)  # Truncation is the better explanation.
            raise
        self.format_name = format_name = self._input.format.name
        self.is_bare = format_name in _BARE_FORMATS
        self.is_stream = format_name in (*_STREAM_FORMATS, *_RECORDER_FORMATS)
        # For these formats FFmpeg guesses each pts, and its guesses change after a seek.
        self.stores_display_times = format_name not in ("avi", "asf", *_RECORDER_FORMATS)
        self.stores_display_times &= not self.is_bare
        codec = self.stream.codec_context
        self._colour_tags = codec.color_primaries, codec.color_trc
        self.drops_bad_frames = codec.name == "hevc"  # This decoder then reports no error.
        is_mjpeg = format_name in ("mjpeg", "mpjpeg")
        self.has_frame_rate = not is_mjpeg and bool(codec.framerate or not self.is_bare)
        is_mp4 = format_name.startswith("mov")
        self.headers_suffice = is_mp4 and codec.name in ("h264", "hevc")
        # MPEG-TS packets have a fixed size. A partial one is the only sign of truncation.
        has_partial_packet = all(self.size % size for size in (188, 192, 204))
        self.stops_mid_frame = format_name == "mpegts" and has_partial_packet

    @property
    def declared_duration_s(self) -> float:
        """The length in the headers, or zero. A stream's length is only an estimate."""
        if self.is_stream:
            return 0
        if self.stream.duration and self.stream.time_base:
            return float(self.stream.duration * self.stream.time_base)
        return (self._input.duration or 0) / av.time_base

    def describe(self) -> str:
        """What `ffprobe` prints about the track. PyAV gives a stream's side data only this way."""
        with captured_log(av.logging.INFO):
            text: str = self._input.dumps_format()
        return text.partition(f"\n  Stream #0:{self.stream.index}")[2].partition("\n  Stream #")[0]

    def close(self) -> None:
        self._input.close()
        self._file.close()

    def packets(self) -> Iterator[Packet]:
        """Goes on after an error, for as long as FFmpeg makes progress in the file."""
        failed_at = -1
        while True:
            try:
                for packet in pyav.demux(self._input, self.stream):
                    # An empty packet means "repeat the last picture", but it would end decoding.
                    if packet.size:
                        yield packet
                return
            except IndexError:  # PyAV can raise this at the end, if a stream has appeared midway.
                return
            except (av.FFmpegError, OSError):
                self.has_read_error = True
                if self._file.tell() <= failed_at:
                    return
                failed_at = self._file.tell()

    def packets_from(self, point: SeekPoint) -> Iterator[Packet]:
        """Yields packets from `point` on. If the seek misses it, scans from the file's start."""
        packets = self.packets()
        first = _find(point, packets) if self._seek(point) else None
        if first is None:
            self._reopen()
            self._select_track()
            packets = self.packets()
            first = next((packet for packet in packets if _is_at(packet, point)), None)
        if first is None:
            raise InvalidMedia("The video is damaged: a keyframe cannot be found again.")
        self.stream.codec_context.skip_frame = "DEFAULT"
        yield first
        yield from packets

    def decode(
        self, packets: Iterable[Packet], on_error: Callable[[Packet], object] | None = None
    ) -> Iterator[av.VideoFrame]:
        """With `on_error`, a packet that cannot be decoded is passed to it, and skipped."""
        for packet in chain(packets, [None]):
            try:
                yield from map(self._with_hdr_tags, self.stream.decode(packet))
            except av.FFmpegError as error:
                if on_error is None or isinstance(error, MemoryError):
                    raise
                if packet is not None:
                    on_error(packet)

    def _with_hdr_tags(self, frame: av.VideoFrame) -> av.VideoFrame:
        """ProRes frames with no colour tags do not inherit those of their container."""
        primaries, transfer = self._colour_tags
        is_untagged = frame.color_trc == frame.color_primaries == frame.colorspace == _UNSPECIFIED
        if is_untagged and is_hdr(transfer):
            frame.color_primaries, frame.color_trc = primaries, transfer
        return frame

    def _open(self) -> None:
        try:
            self._open_input(self._file)
        except InvalidMedia:
            # FFmpeg refuses all of an MP4 that ends inside a fragment's header. In a truncated
            # NUT file, it takes the last bytes for an offset, and seeking that far is an error.
            if (end := formats.usable_length(self._file)) is None:
                raise
            self._open_input(_FileStart(self._file, end))

    def _open_input(self, file: Any) -> None:
        # FFmpeg would take joined JPEGs for one picture, unless it sees several at the start.
        name = "mjpeg" if formats.image_format(self._file) == "JPEG" else None
        self._file.seek(0)
        try:
            self._input = av.open(
                file, "r", name, container_options=self._options, **pyav.ACCEPT_ANY_TAGS
            )
        except (av.FFmpegError, OSError) as error:
            raise formats.unreadable_error(self._file) from error

    def _reopen(self) -> None:
        self._input.close()
        self._open()

    def _select_track(self) -> None:
        [self.stream] = [s for s in self._input.streams.video if s.index == self.choice.index]
        self.stream.codec_context.thread_type = ThreadType.AUTO
        self.stream.codec_context.thread_count = self._threads
        for other in self._input.streams:
            if other is not self.stream:
                other.discard = Discard.all

    def _seek(self, point: SeekPoint) -> bool:
        """Moves to `point` or a little before it. Returns False if that is not possible."""
        if self.format_name in _RECORDER_FORMATS:
            self.stream.codec_context.flush_buffers()
            return True  # The point is usually ahead, because frames are read in order.
        with suppress(av.FFmpegError):
            if self.is_stream and point.offset is not None:
                offset = max(point.offset - _SEEK_MARGIN_BYTES, 0)
                self._input.seek(offset, unsupported_byte_offset=True)
                return True
            if point.timestamp is not None:
                self._input.seek(point.timestamp, stream=self.stream)
                return True
        return False


class _FileStart:
    """A file whose reads and seeks stop at `end`."""

    def __init__(self, file: BinaryIO, end: int) -> None:
        self._file, self._end = file, end
        self.tell = file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(min(offset, self._end), whence)

    def read(self, size: int) -> bytes:
        return self._file.read(max(0, min(size, self._end - self.tell())))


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
