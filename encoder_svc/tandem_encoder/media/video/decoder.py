"""Decodes chosen frames of a video, and as few others as it can."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, groupby, islice, repeat
from pathlib import Path

import av

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.types import Frame, Route, SeekPoint
from tandem_encoder.media.video.container import Container, Packet, reporting_damage

_THREADS = min(4, os.cpu_count() or 1)
_FRAMES_AHEAD = 4  # For each group begun. This is what bounds memory.
# Not HEVC, where a "non-reference" picture can still be used by a higher temporal layer.
_CAN_SKIP_UNREFERENCED = ("h264", "mpeg2video")

_Decoded = Iterator[av.VideoFrame]


def decode_frames(path: Path, frames: Sequence[Frame]) -> Generator[av.VideoFrame]:
    """Groups of pictures are independent, so the next few are begun side by side."""
    groups = [list(group) for _, group in groupby(frames, lambda frame: _route(frame).keyframe)]
    lanes = max(1, min(_THREADS, len(groups)))
    with (
        reporting_damage(),
        closing(_Containers(path, threads=_THREADS // lanes)) as containers,
        ThreadPoolExecutor(lanes) as pool,
    ):

        def decode(group: Sequence[Frame]) -> _Decoded:
            with containers.borrow(_route(group[0])) as container:
                yield from _decode_group(container, group)

        def begin(group: Sequence[Frame]) -> tuple[Future[list[av.VideoFrame]], _Decoded]:
            decoded = decode(group)
            return pool.submit(list, islice(decoded, _FRAMES_AHEAD)), decoded

        waiting = iter(groups)
        begun = deque(map(begin, islice(waiting, lanes + 1)))
        while begun:
            head, rest = begun.popleft()
            ready = head.result()
            begun.extend(map(begin, islice(waiting, 1)))
            yield from chain(ready, rest)


class _Containers:
    """Opening a file costs as much as decoding a keyframe, so each opening serves many groups."""

    def __init__(self, path: Path, threads: int) -> None:
        self._open = partial(Container, path, threads)
        self._opened = ExitStack()
        self._idle: list[Container] = []

    @contextmanager
    def borrow(self, route: Route) -> Iterator[Container]:
        try:
            container = self._idle.pop()
        except IndexError:
            container = self._opened.enter_context(closing(self._open(route.probe)))
        yield container
        self._idle.append(container)

    def close(self) -> None:
        self._opened.close()


def play_from(container: Container, start: SeekPoint) -> _Decoded:
    return _decode(container, container.packets_from(start))


def _route(frame: Frame) -> Route:
    assert frame.route is not None, "the frame comes from another file's survey"
    return frame.route


def _decode_group(container: Container, frames: Sequence[Frame]) -> _Decoded:
    route = _route(frames[0])
    if route.pts is None:
        yield from _shown_at([frame.key for frame in frames], _counted(container, route))
        return
    wanted = deque(_route(frame).pts or 0 for frame in frames)
    for picture in _only_what_is_needed(container, route, set(wanted)):
        if wanted and picture.pts == wanted[0]:
            wanted.popleft()
            yield picture
    # Left over if the keyframe only begins a gradual refresh, or a packet holds no new picture.
    if wanted:
        pictures = play_from(container, route.earlier_keyframe)
        yield from _shown_at(wanted, ((picture.pts or 0, picture) for picture in pictures))


def _only_what_is_needed(container: Container, route: Route, wanted: set[int]) -> _Decoded:
    def packets() -> Iterator[Packet]:
        for packet in container.packets_from(route.keyframe):
            decoder = container.stream.codec_context
            if decoder.name in _CAN_SKIP_UNREFERENCED:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield packet
            wanted.discard(packet.pts)
            if not wanted:
                return

    return _decode(container, packets())


def _counted(container: Container, route: Route) -> Iterator[tuple[int, av.VideoFrame]]:
    """Numbers pictures as they leave the decoder, which puts them in display order.

    A decoder drops an unknown number of pictures after the keyframe that it starts on, so it
    starts one keyframe early, and the count is set right as each later group appears.
    """
    group_starts: deque[int] = deque()

    def numbered_packets() -> Iterator[Packet]:
        number = route.earlier_keyframe.frames_before
        for packet in container.packets_from(route.earlier_keyframe):
            if packet.is_keyframe:
                group_starts.append(number)
            packet.pts = packet.dts = number
            number += not packet.is_discard
            yield packet

    number = route.earlier_keyframe.frames_before
    for picture in _decode(container, numbered_packets()):
        while group_starts and (picture.pts or 0) >= group_starts[0]:
            number = group_starts.popleft()
        yield number, picture
        number += 1


def _shown_at(positions: Iterable[int], pictures: Iterator[tuple[int, av.VideoFrame]]) -> _Decoded:
    """The picture at each position. Where there is none, the one before stays on show."""
    wanted = deque(positions)
    previous = None
    for position, picture in pictures:
        while wanted and wanted[0] <= position:
            yield picture if wanted.popleft() == position else previous or picture
        if not wanted:
            return
        previous = picture
    if previous is None:
        raise InvalidMedia("The video is damaged: a frame cannot be decoded.")
    yield from repeat(previous, len(wanted))


def _decode(container: Container, packets: Iterable[Packet]) -> _Decoded:
    for packet in packets:
        yield from container.stream.decode(packet)
    yield from container.stream.decode(None)
