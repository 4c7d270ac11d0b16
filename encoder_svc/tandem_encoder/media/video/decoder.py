"""Decodes chosen frames of a video, and as few others as it can."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, groupby, islice, repeat
from pathlib import Path

import av

from tandem_core.errors import InvalidMedia
from tandem_core.runtime import cgroups
from tandem_encoder.media.types import Frame, SeekPlan
from tandem_encoder.media.video.container import Container, Packet, reporting_damage

THREADS = min(4, cgroups.usable_cores())
_FRAMES_AHEAD = 4  # Decoded in advance for each started group. This bounds the memory.
# Not HEVC, where a "non-reference" picture can still be used by a higher temporal layer.
_CAN_SKIP_UNREFERENCED = ("h264", "mpeg2video")

_Decoded = Iterator[av.VideoFrame]


class DecodingFailed(InvalidMedia):
    """Frames that were not verified have damage. A probe that verifies them can avoid it."""

    def __init__(self, message: str = "The video is damaged: a frame cannot be decoded.") -> None:
        super().__init__(message)


def decode_frames(path: Path, frames: Sequence[Frame]) -> Generator[av.VideoFrame]:
    """Groups of pictures (GOPs) are independent, so the next few are decoded in parallel."""
    by_keyframe = groupby(frames, lambda frame: _seek_plan(frame).keyframe)
    groups = [list(group) for _, group in by_keyframe]
    threads = max(1, min(THREADS, len(groups)))
    idle: list[Container] = []  # Reused, as opening the file takes as long as decoding a keyframe.
    with reporting_damage(), ExitStack() as opened, ThreadPoolExecutor(threads) as pool:

        def decode(group: Sequence[Frame]) -> _Decoded:
            plan = _seek_plan(group[0])
            if plan.is_verified:
                # How FFmpeg conceals damage depends on its threads, and on what it decoded before.
                with closing(Container(path, track=plan.track)) as container:
                    yield from _decode_group(container, group)
                return
            try:
                container = idle.pop()
            except IndexError:
                container = Container(path, THREADS // threads, plan.needs_codec_probe, plan.track)
                opened.callback(container.close)
            yield from _decode_group(container, group)
            idle.append(container)

        def start(group: Sequence[Frame]) -> tuple[Future[list[av.VideoFrame]], _Decoded]:
            decoded = decode(group)
            return pool.submit(list, islice(decoded, _FRAMES_AHEAD)), decoded

        waiting = deque(groups[threads + 1 :])
        started = deque(start(group) for group in groups[: threads + 1])
        while started:
            head, rest = started.popleft()
            ready = head.result()
            if waiting:
                started.append(start(waiting.popleft()))
            yield from chain(ready, rest)


def _seek_plan(frame: Frame) -> SeekPlan:
    assert frame.seek_plan is not None, "the frame comes from another file's probe"
    return frame.seek_plan


def _decode_group(container: Container, frames: Sequence[Frame]) -> _Decoded:
    plan = _seek_plan(frames[0])
    if plan.pts is None:
        numbers = [frame.key for frame in frames]
        yield from _pictures_at(numbers, _decode_numbered(container, plan), plan)
        return
    wanted = deque(_seek_plan(frame).pts or 0 for frame in frames)
    for picture in _decode_wanted(container, plan, set(wanted)):
        if wanted and picture.pts == wanted[0]:
            wanted.popleft()
            yield picture
    # Some frames may be missing: the keyframe only began an intra refresh, or a packet had no new
    # picture. Decode again from the earlier keyframe.
    if wanted:
        if container.drops_bad_frames and not plan.is_verified:
            raise DecodingFailed
        pictures = _decode(container, container.packets_from(plan.earlier_keyframe), plan)
        yield from _pictures_at(wanted, ((each.pts or 0, each) for each in pictures), plan)


def _decode(container: Container, packets: Iterable[Packet], plan: SeekPlan) -> _Decoded:
    """Passes over damage only if the probe has looked for it, and so has reported it."""
    if plan.is_verified:
        yield from container.decode(packets, on_error=lambda packet: None)
        return
    for picture in container.decode(packets, on_error=_fail):
        if picture.is_corrupt:
            raise DecodingFailed
        yield picture


def _fail(packet: Packet) -> None:
    raise DecodingFailed


def _decode_wanted(container: Container, plan: SeekPlan, wanted: set[int]) -> _Decoded:
    def packets() -> Iterator[Packet]:
        for packet in container.packets_from(plan.keyframe):
            decoder = container.stream.codec_context
            if decoder.name in _CAN_SKIP_UNREFERENCED and not plan.is_verified:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield packet
            wanted.discard(packet.pts)
            if not wanted:
                return

    return _decode(container, packets(), plan)


def _decode_numbered(container: Container, plan: SeekPlan) -> Iterator[tuple[int, av.VideoFrame]]:
    """Numbers the pictures in display order, for a video without usable timestamps.

    A decoder drops an unknown number of pictures after its first keyframe. So decoding starts one
    keyframe early, and the count is corrected at the start of each later group.
    """
    group_starts: deque[int] = deque()

    def numbered_packets() -> Iterator[Packet]:
        number = plan.earlier_keyframe.frames_before
        for packet in container.packets_from(plan.earlier_keyframe):
            if packet.is_keyframe:
                group_starts.append(number)
            packet.pts = packet.dts = number
            if not packet.is_discard:
                number += 1
            yield packet

    number = plan.earlier_keyframe.frames_before
    for picture in _decode(container, numbered_packets(), plan):
        while group_starts and (picture.pts or 0) >= group_starts[0]:
            number = group_starts.popleft()
        yield number, picture
        number += 1


def _pictures_at(
    positions: Iterable[int], pictures: Iterator[tuple[int, av.VideoFrame]], plan: SeekPlan
) -> _Decoded:
    """Yields the picture at each position. If a position has none, yields the previous picture."""
    wanted = deque(positions)
    previous = None
    for position, picture in pictures:
        while wanted and wanted[0] <= position:
            is_exact = wanted.popleft() == position
            yield picture if is_exact or previous is None else previous
        if not wanted:
            return
        previous = picture
    # A decoder with threads hides an error in the last packets, and only gives too few pictures.
    if previous is None or not plan.is_verified:
        raise DecodingFailed
    yield from repeat(previous, len(wanted))
