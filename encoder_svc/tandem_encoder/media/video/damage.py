"""Finds the frames that damage has spoilt, by decoding them, and chooses neighbours for them.

Some truncation cannot be found: a cut between two frames of DV or Y4M, between two packs of
MPEG-PS, or in bare MJPEG. A cut in ASF or in another bare stream shows only in the last frame.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.timeline import Indices, Window, take_distinct
from tandem_encoder.media.video.container import Container, Packet
from tandem_encoder.media.video.decoder import THREADS
from tandem_encoder.media.video.index import VideoIndex

Mask = NDArray[np.bool_]

# A neighbour is at most this far away. In longer damage, FFmpeg's concealed frames are used.
_NEAR_S = 10
_MIN_MARGIN = 8  # This many frames on each side of a chosen frame are decoded too.
# Once damage is found, about this many more pixels are decoded. That covers all of a short clip.
_SURVEY_PIXELS = 500_000_000
_PLACES_NAMED = 3


class Damage:
    """What is known about a video's damage. Frames that were not decoded count as intact."""

    def __init__(self, path: Path, index: VideoIndex) -> None:
        self._path, self._index = path, index
        # For each packet:
        self._is_flawed = index.packets["invalid"] | index.packets["partial"]
        self._is_blank = index.packets["invalid"].copy()  # It gives no picture.
        # For each frame:
        self._is_checked = np.zeros(len(index.shown), np.bool_)
        self._first_packets = index.first_packets_decoded()

    @property
    def is_found(self) -> bool:
        return bool(self._spoilt().any())

    def replace_lost(self, wanted: Indices, window: Window) -> Indices:
        """Returns `wanted`, with the nearest usable frame in place of each lost one."""
        margin = _MIN_MARGIN
        self._check(wanted, margin)
        if self.is_found:
            first = self._index.first_picture
            self._check(wanted, _SURVEY_PIXELS // (2 * len(wanted) * first.width * first.height))
        while not self._is_checked[chosen := self._nearest_usable(wanted, window)].all():
            margin *= 2
            self._check(chosen, margin)
        return chosen

    def warnings(self) -> list[str]:
        spoilt, concealed = self._spoilt(), self._concealed()
        return [
            f"The video is damaged {self._places(frames)}. {outcome}"
            for frames, outcome in (
                (spoilt & ~concealed, "Neighbouring frames stand in for the lost ones."),
                (concealed, "The frames there may show errors."),
            )
            if frames.any()
        ]

    def _spoilt(self) -> Mask:
        """The frames that a flawed packet can affect. That lasts until the next keyframe."""
        first, last = self._index.packets_used()
        flaws_before = np.append(0, np.cumsum(self._is_flawed))
        spoilt: Mask = flaws_before[last + 1] > flaws_before[first]
        return spoilt

    def _concealed(self) -> Mask:
        """The frames in damage that is too long for neighbours to stand in."""
        spoilt = self._spoilt()
        if spoilt.mean() > 0.5:
            return spoilt
        concealed, edges_s = np.zeros_like(spoilt), self._edges_s()
        for start, stop in _runs(spoilt):
            concealed[start:stop] = edges_s[stop] - edges_s[start] > _NEAR_S
        return concealed

    def _nearest_usable(self, wanted: Indices, window: Window) -> Indices:
        spoilt = self._spoilt()
        blank = spoilt & self._is_blank[self._index.shown]
        if blank.mean() > 0.5:
            raise InvalidMedia(
                f"The video is damaged: at least {blank.sum():,} of its {len(blank):,} frames "
                "cannot be decoded."
            )
        is_usable = ~spoilt | (self._concealed() & ~blank)
        timeline, usable = self._index.timeline, np.flatnonzero(is_usable)
        # A stream does not list its frames, so a hole shows only as a long time with one frame.
        lost_s = np.diff(self._edges_s())[~is_usable].sum()
        if self._index.container.is_stream and lost_s > timeline.duration_s / 2:
            raise InvalidMedia("The video is damaged: over half of its length is lost.")
        candidates = np.intersect1d(usable, window.frames, assume_unique=True)
        if len(candidates):
            nearest = timeline.nearest(candidates, wanted)
            return (
                take_distinct(candidates, nearest) if len(candidates) > len(wanted) else candidates
            )
        outside = usable[timeline.nearest(usable, wanted[:1])]
        if abs(timeline.time_s(outside[0]) - timeline.time_s(wanted[0])) > _NEAR_S:
            raise InvalidMedia("The video is damaged: no frame from start_s to end_s is left.")
        return outside

    def _check(self, frames: Indices, margin: int) -> None:
        """Decodes the frames within `margin` of `frames`, unless that was done before."""
        near = np.zeros_like(self._is_checked)
        for frame in frames.tolist():
            near[max(frame - margin, 0) : frame + margin + 1] = True
        ranges: list[range] = []  # Of packets.
        _, last_packets = self._index.packets_used()
        for start, stop in _runs(near & ~self._is_checked):
            first = int(self._first_packets[start:stop].min())
            end = int(last_packets[start:stop].max()) + 1
            if ranges and first < ranges[-1].stop:
                earlier = ranges.pop()
                first, end = min(first, earlier.start), max(end, earlier.stop)
            ranges.append(range(first, end))
        with ThreadPoolExecutor(THREADS) as pool:
            for numbers, found in zip(ranges, pool.map(self._decode, ranges), strict=True):
                self._note(numbers, *found)

    def _decode(self, numbers: range) -> tuple[list[int], list[int]]:
        """Returns the packets that gave a picture, and those with an error."""
        index, failed = self._index, []
        with closing(Container(self._path, track=index.container.choice.index)) as container:

            def numbered() -> Iterator[Packet]:
                packets = container.packets_from(index.seek_point(numbers.start))
                for number, packet in zip(numbers, packets, strict=False):
                    packet.pts = packet.dts = number
                    yield packet

            pictures = container.decode(numbered(), lambda packet: failed.append(packet.pts or 0))
            outcomes = [(picture.pts or 0, picture.is_corrupt) for picture in pictures]
        decoded = [number for number, _ in outcomes]
        # In an open GOP, the pictures that are shown before the keyframe need the previous GOP.
        leading = decoded.index(numbers.start) if numbers.start in decoded else 0
        return decoded, failed + [number for number, corrupt in outcomes[leading:] if corrupt]

    def _note(self, numbers: range, decoded: list[int], flawed: list[int]) -> None:
        index = self._index
        covered = (self._first_packets >= numbers.start) & (index.shown < numbers.stop)
        self._is_checked |= covered
        blank = np.setdiff1d(index.shown[covered], decoded)
        self._is_blank[blank] = True
        self._is_flawed[[number for number in flawed if number in numbers]] = True
        if index.container.drops_bad_frames:
            # A leading picture is often lost with the previous GOP. That does no harm to its own.
            is_lost = covered & self._is_blank[index.shown]
            self._is_flawed[index.shown[is_lost & ~index.leading_frames()]] = True
            self._is_flawed[index.shown[is_lost & ~self._spoilt()]] = True

    def _edges_s(self) -> NDArray[np.float64]:
        return np.append(self._index.timeline.times_s, self._index.timeline.duration_s)

    def _places(self, frames: Mask) -> str:
        edges_s, runs = self._edges_s(), _runs(frames)
        named = [f"from {edges_s[a]:.2f} s to {edges_s[b]:.2f} s" for a, b in runs[:_PLACES_NAMED]]
        more = f" ({len(runs):,} places in all)" if len(runs) > _PLACES_NAMED else ""
        return ", ".join(named) + more


def _runs(mask: Mask) -> list[list[int]]:
    """The start and stop of each run of true values."""
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    runs: list[list[int]] = changes.reshape(-1, 2).tolist()
    return runs
