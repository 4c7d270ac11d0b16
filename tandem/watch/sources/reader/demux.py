"""Reads the compressed frames of a source's main video track."""

import io
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import av
from av.container import InputContainer
from av.stream import Discard

from tandem.watch.sources.reader.messages import ReadError
from tandem_core.runtime import pyav
from tandem_core.runtime.video import decodable_tracks, track_rank

Packet: TypeAlias = "av.Packet[av.VideoStream]"

# None of these formats names other files or URLs.
FORMATS = "mov,matroska,mpegts,mpeg,flv,live_flv,avi,asf,nut,ogg,mxf,dhav,h264,hevc,mpjpeg,mjpeg"
# By default, FFmpeg holds back the first seconds to guess the frame rate.
_QUICK_START = {"fpsprobesize": "0", "analyzeduration": "1000000"}
# An Annex B stream repeats its parameter sets (VPS, SPS and PPS) before keyframes.
_PARAMETER_SET = {
    "h264": re.compile(rb"(?s)\0\0\x01[\x27\x47\x67\x28\x48\x68].*?(?=\0+\0\x01|\Z)"),
    "hevc": re.compile(rb"(?s)\0\0\x01[\x40\x42\x44].*?(?=\0+\0\x01|\Z)"),
}
_ERRORS_IN_A_ROW = 100


@dataclass(frozen=True, slots=True)
class Track:
    """What a clip's header needs, and what the container says about time."""

    template: av.VideoStream  # A copy, which outlives the connection.
    extradata: bytes
    size: tuple[int, int]
    format_name: str
    is_live: bool
    duration_s: float  # Zero if the headers do not give it.
    start_s: float
    has_b_frames: bool


@dataclass(slots=True)
class Frame:
    packet: Packet
    track: Track
    pts_s: float | None
    duration_s: float
    arrival: float  # Unix time.
    time_s: float = 0  # In the source's own time. A clock sets it.


def open_input(source: Any, options: dict[str, str], name: str | None = None) -> InputContainer:
    # FFmpeg's log has URLs in it. PyAV keeps it off, and the parent discards stderr.
    options = _QUICK_START | options
    container: InputContainer = av.open(
        source, "r", name, container_options=options, **pyav.ACCEPT_ANY_TAGS
    )
    return container


def frames_of(container: InputContainer, *, is_live: bool) -> Iterator[Frame]:
    stream = _main_video(container)
    track = _track_of(container, stream, is_live)
    tick_s = float(stream.time_base or 0)
    nominal_s = 1 / float(stream.guessed_rate or 25)
    for packet in _packets(container, stream):
        arrival = time.time()
        if packet.is_keyframe:
            track = _updated(track, packet)
            packet = _with_parameter_sets(packet, track)
        # These two formats store only the decoding time.
        ticks = packet.dts if track.format_name in ("avi", "asf") else packet.pts
        pts_s = None if ticks is None else ticks * tick_s
        if is_live and track.format_name in ("mpjpeg", "mjpeg"):
            pts_s = arrival
        yield Frame(packet, track, pts_s, (packet.duration or 0) * tick_s or nominal_s, arrival)


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[Packet]:
    """Goes on after damage, for as long as FFmpeg finds more frames."""
    errors = 0
    while True:
        try:
            for packet in pyav.demux(container, stream):
                if packet.size:
                    errors = 0
                    yield packet
            return
        except IndexError:  # PyAV can raise this at the end, if a stream has appeared midway.
            return
        except av.InvalidDataError:
            if (errors := errors + 1) == _ERRORS_IN_A_ROW:
                raise


def _main_video(container: InputContainer) -> av.VideoStream:
    videos = decodable_tracks(container)
    if not videos:
        raise ReadError("It has no video track that can be read.")
    main = max(videos, key=track_rank)
    for other in container.streams:
        if other is not main:
            other.discard = Discard.all  # HLS then downloads only one variant.
    return main


def _track_of(container: InputContainer, stream: av.VideoStream, is_live: bool) -> Track:
    codec, name = stream.codec_context, container.format.name.partition(",")[0]
    holder = av.open(io.BytesIO(), "w", "mp4")
    if codec.name not in holder.supported_codecs:
        holder = av.open(io.BytesIO(), "w", "matroska")
    template = holder.add_stream_from_template(stream, opaque=True)
    if stream.sample_aspect_ratio:  # The container's ratio overrides the codec's.
        template.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
    tick_s = float(stream.time_base or 0)
    duration_s = (stream.duration or 0) * tick_s if name == "mov" else 0
    if name == "hls":
        duration_s = (container.duration or 0) / av.time_base
    return Track(
        template,
        codec.extradata or b"",
        (codec.width, codec.height),
        name,
        is_live,
        duration_s,
        (stream.start_time or 0) * tick_s,
        bool(codec.has_b_frames),
    )


def _parameter_sets(data: "Packet | bytes", track: Track) -> bytes | None:
    """Returns None for a stream that is not in Annex B form."""
    pattern = _PARAMETER_SET.get(track.template.codec_context.name)
    if pattern is None or track.extradata[:1] == b"\1":
        return None
    return b"".join(b"\0" + found for found in pattern.findall(bytes(data)))


def _updated(track: Track, keyframe: Packet) -> Track:
    """A camera can change its resolution at any keyframe."""
    extradata = _parameter_sets(keyframe, track) or track.extradata
    if keyframe.has_sidedata("new_extradata"):
        extradata = bytes(keyframe.get_sidedata("new_extradata"))
    is_same = extradata in (track.extradata, _parameter_sets(track.extradata, track))
    if is_same and all(track.size):
        return track
    decoder = av.VideoCodecContext.create(track.template.codec_context.name, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata, decoder.thread_count = extradata, 1
    try:
        [picture, *_] = decoder.decode(keyframe) + decoder.decode(None)
    except (av.FFmpegError, ValueError):
        return track
    return replace(track, extradata=extradata, size=(picture.width, picture.height))


def _with_parameter_sets(keyframe: Packet, track: Track) -> Packet:
    """With them, decoding can start at any keyframe of a clip whose resolution changes."""
    if _parameter_sets(keyframe, track) != b"":
        return keyframe
    whole = cast(Packet, av.Packet(track.extradata + bytes(keyframe)))
    whole.pts, whole.dts, whole.duration = keyframe.pts, keyframe.dts, keyframe.duration
    whole.is_keyframe = True
    return whole
