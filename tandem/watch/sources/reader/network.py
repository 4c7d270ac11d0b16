"""Reads a URL in a thread, so that a stream which stops can be noticed."""

import queue
import re
import threading
import time
from collections.abc import Iterator
from itertools import pairwise, takewhile

import av

from tandem.watch.sources.reader.demux import FORMATS, Frame, frames_of, open_input
from tandem.watch.sources.reader.messages import HEARTBEAT_S, Alive, Ask, ReadError

# A playlist or a redirect can name any URL. These lists keep FFmpeg away from local files.
_RTSP = {
    "protocol_whitelist": "tcp,tls,rtp,udp",
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
}
_HTTP = {
    "protocol_whitelist": "http,https,tcp,tls,crypto,httpproxy",
    "format_whitelist": f"{FORMATS},hls,aac,ac3,eac3,mp3,webvtt",
    "extension_picky": "0",  # Many servers give their segments no suffix, or a wrong one.
    "seg_max_retry": "2",
}
_LEADING_PICTURE = re.compile(rb"\0\0\x01[\x0c\x0e\x10\x12]")  # NAL units of types 6 to 9.
_QUEUED_FRAMES = 256
_FIRST_FRAME_S = 20
_FIRST_KEYFRAME_S = 120
_SILENCE_S = 5
_WARM_UP_S = 0.5
_WARM_UP_FRAMES = 4000
_LONGEST_STEP_S = 10


def frames_from(url: str, ask: Ask) -> Iterator[Frame]:
    """Starts at a keyframe. Ends without an error if the parent asks it to stop."""
    received = _received(url, ask)
    give_up_at = time.monotonic() + _FIRST_KEYFRAME_S
    for first in received:
        if first and first.packet.is_keyframe and all(first.track.size):
            break
        if time.monotonic() > give_up_at:
            raise ReadError(f"The stream has had no keyframe for {_FIRST_KEYFRAME_S} s.")
    else:
        return
    opening = [first]
    try:
        if first.track.is_live:
            _warm_up(opening, received)
    finally:  # These frames count even if the connection has broken.
        _date_first(opening)
        yield from opening
    yield from filter(None, received)


def _warm_up(opening: list[Frame], received: Iterator[Frame | None]) -> None:
    end_at = time.monotonic() + _WARM_UP_S
    for frame in received:
        if frame:
            opening.append(frame)
        if time.monotonic() > end_at or len(opening) == _WARM_UP_FRAMES:
            return


def _date_first(opening: list[Frame]) -> None:
    """A stream opens with a burst of older frames. The newest tells when the first was filmed."""
    first = opening[0]
    timed = [(frame.pts_s, frame.arrival) for frame in opening if frame.pts_s is not None]
    if not timed:
        return
    if first.pts_s is None:  # FFmpeg gives no time to the first frame of RTSP.
        leading = [frame.pts_s or 0 for frame in takewhile(_is_leading, opening[1:])]
        first.pts_s = (
            max(leading) + first.duration_s if leading else min(timed)[0] - first.duration_s
        )
    for (before_s, _), (pts_s, arrival) in pairwise([(first.pts_s, 0), *timed]):
        if abs(pts_s - before_s) > _LONGEST_STEP_S:
            return
        first.arrival = min(first.arrival, arrival - (pts_s - first.pts_s))


def _is_leading(frame: Frame) -> bool:
    """Whether an H.265 frame is shown before the keyframe that it follows."""
    is_hevc = frame.track.template.codec_context.name == "hevc"
    return is_hevc and _LEADING_PICTURE.search(bytes(frame.packet)) is not None


def _received(url: str, ask: Ask) -> Iterator[Frame | None]:
    """Yields None when nothing has arrived for a moment."""
    arrived: queue.Queue[Frame | Exception | None] = queue.Queue(_QUEUED_FRAMES)
    threading.Thread(target=_receive, args=(url, arrived), daemon=True).start()
    limit_s: float = _FIRST_FRAME_S
    silent_s = longest_s = count = 0.0
    asked_at = time.monotonic()
    while True:
        if time.monotonic() - asked_at >= HEARTBEAT_S:
            if not ask(Alive()):
                return
            asked_at = time.monotonic()
        try:
            item = arrived.get(timeout=HEARTBEAT_S)
        except queue.Empty:
            if (silent_s := silent_s + HEARTBEAT_S) >= limit_s:
                raise ReadError(f"No frame has arrived for {silent_s:.0f} s.") from None
            yield None
            continue
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        # HLS arrives in segments, and some cameras send a frame only every few seconds.
        longest_s = max(longest_s, silent_s) if count else 0
        is_steady = item.track.is_live and item.track.format_name != "hls" and count > 2
        limit_s = max(_SILENCE_S if is_steady else _FIRST_FRAME_S, min(3 * longest_s, 60))
        silent_s, count = 0, count + 1
        yield item


def _receive(url: str, arrived: queue.Queue[Frame | Exception | None]) -> None:
    try:
        is_rtsp = url.startswith("rtsp")
        container = open_input(url, _RTSP, "rtsp") if is_rtsp else open_input(url, _HTTP)
        if container.format.name == "hls":
            is_live = not container.duration
        else:
            is_live = is_rtsp or container.format.name == "mpjpeg" or (container.size or 0) <= 0
        for frame in frames_of(container, is_live=is_live):
            arrived.put(frame)
        arrived.put(ReadError("The stream has ended.") if is_live else None)
    except av.FFmpegError as error:
        arrived.put(_explained(error))
    except Exception as error:
        arrived.put(error)


def _explained(error: av.FFmpegError) -> ReadError:
    """The error's own text has the URL in it."""
    match error:
        case av.HTTPUnauthorizedError():
            return ReadError("The user name or the password is wrong or missing (401).", "password")
        case av.HTTPForbiddenError():
            return ReadError("Access is refused (403). Check the password or token.", "password")
        case av.HTTPNotFoundError():
            return ReadError("There is no stream at this path (404).", "address")
        case av.HTTPClientError():
            return ReadError(
                f"The request is refused. Check the path. {error.strerror}.", "address"
            )
        case av.InvalidDataError() | av.ArgumentError():
            return ReadError("The answer is not a video stream that can be read.")
        case av.EOFError():
            return ReadError("The connection was closed.")
    return ReadError(f"The connection has failed: {error.strerror}.")
