"""Lists a track's packets, and notes the damage that shows without decoding."""

import struct
from dataclasses import dataclass
from itertools import chain

import av.logging
import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.video.container import Container, Packet
from tandem_encoder.media.video.ffmpeg_log import Log

# A value that the container does not give is NaN. A partial packet lacks bytes, or is beside a
# hole. An invalid one cannot be decoded. `logged` counts FFmpeg's messages up to the packet,
# and `head` is its first four bytes.
_COLUMNS = [
    *(
        (name, np.float64)
        for name in ("pts", "dts", "duration", "offset", "size", "logged", "head")
    ),
    *((name, np.bool_) for name in ("key", "hidden", "partial", "invalid")),
]
# Where the extradata of an MP4-style stream gives the size of each NAL unit's length field.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
_HEAD = struct.Struct(">I").unpack_from
_AVI_CHUNK_HEADER_BYTES = 8
# What each demuxer logs when it skips damage. Any error of Matroska's means that.
_SKIP_MESSAGES = {"flv": "Packet mismatch", "mxf": "edit unit sync lost", "ogg": "CRC mismatch"}
_CUT_MESSAGES = ("ended prematurely", "failed to seek to FooterPartition")


@dataclass(frozen=True, slots=True)
class PacketList:
    rows: np.ndarray
    is_cut: bool  # The file ends in the middle of a frame.
    has_skipped: bool  # The demuxer could not read a part of the file.


def read_packets(container: Container, log: Log) -> PacketList:
    """Reads from the first keyframe to the last whole frame. A capture can be cut anywhere."""
    rows = _read_rows(container, log)
    is_cut = len(rows) > 0 and _last_frame_is_cut(container, rows[-1], log)
    if is_cut:
        rows = rows[:-1]
        if container.format_name == "mpeg":
            rows["partial"] = False  # FFmpeg flags the whole frames of the cut pack too.
    elif container.format_name == "yuv4mpegpipe" and len(rows):  # FFmpeg has dropped that frame.
        is_cut = container.size - rows["offset"][-1] - rows["size"][-1] >= len("FRAME")
    if rows["hidden"].all():
        raise InvalidMedia("The video is empty or truncated: it has no frames.")

    # Multipart MJPEG always ends in an error, because its last boundary has no picture.
    has_skipped = container.has_read_error and container.format_name != "mpjpeg"
    # Some demuxers skip what they cannot read, and say so only in the log.
    logged = rows["logged"].copy()  # In one block, so that no search has to copy it.
    for number, (level, source, text) in enumerate(log):
        is_error = source.startswith("matroska") and level <= av.logging.ERROR
        has_skip = source in _SKIP_MESSAGES and _SKIP_MESSAGES[source] in text
        after = int(np.searchsorted(logged, number, side="right"))
        if (is_error or source == "mxf") and any(cut in text for cut in _CUT_MESSAGES):
            is_cut = True
        elif is_error or (has_skip and after < len(rows)):
            has_skipped = True
            _mark_hole(rows, after or _after_widest_gap(rows))
    if container.format_name == "avi" and not is_cut:
        has_skipped |= _restore_avi_times(container, rows)
    if container.is_stream and rows["partial"].any():
        _excuse_joins(rows)
    elif not container.is_stream and not rows["key"][0] and _lost_key_flag(container, rows):
        # It stays, so that the later frames keep their times.
        rows["key"][0] = rows["invalid"][0] = True
    # Damage that spans several packets has probably begun inside the one before them.
    rows["partial"][:-2] |= rows["invalid"][1:-1] & rows["invalid"][2:]
    return PacketList(rows[rows["key"].argmax() :], is_cut, has_skipped)


def _last_frame_is_cut(container: Container, last: np.void, log: Log) -> bool:
    bytes_after = container.size - last["offset"] - last["size"]
    match container.format_name:
        case "dv":  # FFmpeg fills the frame up.
            return bool(bytes_after < 0)
        case "nut":  # An index follows the last frame.
            return bool(bytes_after <= 0)
        case "mpeg":  # Only a pack that ends early is called corrupt.
            return any(source == "mpeg" and "Packet corrupt" in text for _, source, text in log)
    return bool(container.stops_mid_frame or last["partial"])


def _read_rows(container: Container, log: Log) -> np.ndarray:
    def row(p: Packet) -> tuple[object, ...]:
        head, key, hidden = _HEAD(p)[0] if p.size > 3 else 0, p.is_keyframe, p.is_discard
        return p.pts, p.dts, p.duration, p.pos, p.size, len(log), head, key, hidden, p.is_corrupt, 0

    values = map(row, container.packets())
    # One flat array is much quicker to fill than records.
    table = np.fromiter(chain.from_iterable(values), np.float64).reshape(-1, len(_COLUMNS))
    rows: np.ndarray = unstructured_to_structured(table, np.dtype(_COLUMNS))
    codec = container.stream.codec_context
    header, at = codec.extradata or b"", _LENGTH_SIZE_AT.get(codec.name)
    if at and len(header) > at and header[0] == 1 and header[at] & 3 == 3:
        # Each packet starts with the length of its first NAL unit. Some writers leave a start
        # code, 00 00 01, in its place, and FFmpeg accepts that.
        length = rows["head"]
        rows["invalid"] = ((length == 0) | (length > rows["size"] - 4)) & (length // 256 != 1)
    return rows


def _mark_hole(rows: np.ndarray, after: int) -> None:
    """Marks the packet before a hole. That spoils those after it too, up to a keyframe."""
    if after > 0:
        rows["partial"][after - 1] = True


def _after_widest_gap(rows: np.ndarray) -> int:
    """Finds a hole that FFmpeg met as it opened the file. Zero if the error was in a header."""
    if len(rows) < 2:
        return 0
    widest = int(np.argmax(np.diff(rows["offset"]) - rows["size"][:-1]))
    steps = np.diff(np.fmax.accumulate(rows["pts"]))
    return widest + 1 if steps[widest] > 2 * np.median(np.diff(np.sort(rows["pts"]))) else 0


def _restore_avi_times(container: Container, rows: np.ndarray) -> bool:
    """FFmpeg times an AVI's frames by counting them. After a hole, only the index is right."""
    entries = container.stream.index_entries
    if len(entries) <= len(rows):
        return False
    times = {e.pos + _AVI_CHUNK_HEADER_BYTES: e.timestamp for e in entries if e.size}
    listed = np.array([times.get(offset, np.nan) for offset in rows["offset"].tolist()])
    holes = np.flatnonzero(np.diff(np.fmax.accumulate(listed - rows["dts"])) > 0) + 1
    if max(times, default=0) > rows["offset"][-1] and len(times) > len(rows):
        holes = np.append(holes, len(rows))
    for after in holes.tolist():
        _mark_hole(rows, after)
    if len(holes):
        rows["pts"], rows["dts"] = np.nan, listed
    return bool(len(holes))


def _excuse_joins(rows: np.ndarray) -> None:
    """Joining two recordings breaks the continuity counter near a keyframe, and loses nothing."""
    steps = np.diff(rows["dts"])
    usual_step = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
    for keyframe in np.flatnonzero(rows["key"]).tolist():
        near = rows["partial"][max(keyframe - 2, 0) : keyframe + 1]
        # If frames are missing just after the keyframe, the break is a loss in its GOP.
        is_loss = near.any() and (steps[keyframe : keyframe + 2] > 1.9 * usual_step).any()
        near[:] = False
        near[-1] = is_loss


def _lost_key_flag(container: Container, rows: np.ndarray) -> bool:
    """Whether the first packet was a keyframe before it was damaged."""
    entries = container.stream.index_entries
    is_listed = len(entries) and entries[0].is_keyframe and entries[0].size == rows["size"][0]
    return bool(rows["invalid"][0] or is_listed)
