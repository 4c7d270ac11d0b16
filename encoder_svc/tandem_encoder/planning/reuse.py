"""`reuse_still`: plans which cells of a video's frames run through the tower.

The plan is made from pixels alone, and enters the handles. So rows never depend on a cache or on
load, and `computed_share` is known even if the tower does not run.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from PIL import Image

from tandem_core.runtime.fairness import FairSemaphore
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Family, MediaLayout, Unit
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.media import changes
from tandem_encoder.media.frame_sampling import DEFAULT_FPS
from tandem_encoder.media.preprocessing import Masks, Pixels, PixelSpec, in_batches
from tandem_encoder.media.types import Frame

# A chain is one tower call, so other tenants wait for it. Its cells add up to at most this many
# units. They must also fit in the encoder's working memory, but two units are always allowed.
_MAX_WORK, _MIN_WORK = 6, 2
_PIXELS_PER_CHAIN = 8192 * 14 * 14
_CACHE_BYTES = 32 << 20  # For masks, so that a second question about a video decodes nothing.
_BYTES_PER_ENTRY = 4096  # For its key.

Decode = Callable[[Sequence[PixelSpec]], Awaitable[list[Pixels]]]


@dataclass(frozen=True, slots=True)
class ReuseSettings:
    """benchmarks/reuse/quality.py chose these."""

    threshold: float = 24  # Out of 255.
    group: int = 2  # Patches run in squares of this many a side.
    margin: int = 2  # The patches that run on each side of a strong change.
    interval: int = 16  # The most units from one key frame to the next.


class ReusePlanner:
    settings = ReuseSettings()

    def __init__(self, family: Family, workers: int) -> None:
        self._family, self._workers = family, workers
        self._slots = FairSemaphore(2 * workers, workers)  # Bounds the thumbnails in memory.
        self._cache: OrderedDict[Hashable, Masks] = OrderedDict()  # Least recently used first.
        self._cached_bytes = 0

    async def plan(
        self, layout: MediaLayout, options: MediaOptions, source: Hashable, decode: Decode
    ) -> MediaLayout:
        """`source` identifies all but the pixel specs that the pixels depend on."""
        settings = self.settings
        if options.HasField("reuse_threshold"):
            settings = replace(settings, threshold=options.reuse_threshold)
        specs = [unit.pixel_spec for unit in layout.units]
        intervals = list(_intervals(specs, options.fps or DEFAULT_FPS, settings.interval))
        masks: list[Masks] = []
        for first in range(0, len(intervals), self._workers):
            tasks = [
                asyncio.create_task(self._masks(interval, settings, source, decode))
                for interval in intervals[first : first + self._workers]
            ]
            try:
                masks += [await task for task in tasks]
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        links = (link for pair in zip(intervals, masks, strict=True) for link in _links(*pair))
        segments = tuple(
            segment if isinstance(segment, str) else _linked(segment, *next(links))
            for segment in layout.segments
        )
        share = sum(map(np.count_nonzero, masks)) / sum(each.size for each in masks)
        return replace(layout, segments=segments, computed_share=float(share))

    async def _masks(
        self, specs: list[PixelSpec], settings: ReuseSettings, source: Hashable, decode: Decode
    ) -> Masks:
        key = source, settings, repr([spec.identity for spec in specs])
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        (width, height), cell = specs[0].sizes[-1], self._family.cell
        grid = height // cell, width // cell
        if len(specs) == 1:
            return np.ones((1, *grid), np.bool_)
        size = width // changes.SHRINK, height // changes.SHRINK
        small = [PixelSpec(spec.frames, (size,), Image.Resampling.BOX) for spec in specs]
        async with self._slots.take():
            thumbnails = [each for batch in in_batches(small) for each in await decode(batch)]
            masks = await asyncio.to_thread(
                changes.find_changes,
                thumbnails,
                grid,
                cell=cell,
                group=max(1, settings.group * self._family.patch // cell),
                margin=math.ceil(settings.margin * self._family.patch / cell),
                threshold=settings.threshold,
                max_work=min(max(_PIXELS_PER_CHAIN / (width * height), _MIN_WORK), _MAX_WORK),
            )
        self._remember(key, masks)
        return masks

    def _remember(self, key: Hashable, masks: Masks) -> None:
        if key not in self._cache:
            self._cache[key] = masks
            self._cached_bytes += masks.size + _BYTES_PER_ENTRY
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size + _BYTES_PER_ENTRY


def _intervals(specs: list[PixelSpec], fps: float, length: int) -> Iterator[list[PixelSpec]]:
    """Splits the units at fixed times if possible, so that overlapping windows share chains."""
    depth = len(specs[0].frames)
    numbers = _numbers([spec.frames[0] for spec in specs], fps, depth) // (length * depth)
    for _, group in groupby(zip(numbers, specs, strict=True), lambda each: each[0]):
        units = [spec for _, spec in group]
        yield from (units[first : first + length] for first in range(0, len(units), length))


def _numbers(frames: list[Frame], fps: float, step: int) -> np.ndarray:
    """Each frame's place on the grid of `fps`, or in the file. If it is on neither, in the list."""
    ticks = np.ceil(np.array([frame.time_s for frame in frames]) * min(fps, 1e6) - 1e-6)
    for numbers in (ticks, np.array([frame.key for frame in frames])):
        if len(frames) > 1 and np.median(np.diff(numbers)) == step:
            return numbers
    return np.arange(len(frames)) * step


def _links(specs: list[PixelSpec], masks: Masks) -> Iterator[tuple[PixelSpec, Chain | None]]:
    """For each unit, the unit whose rows it gets: itself, or the last one that had a change.

    A key frame that no change follows needs no chain. It has the exact path's handle and rows.
    """
    key_frames = np.flatnonzero(masks.all(axis=(1, 2))).tolist()
    for first, end in pairwise([*key_frames, len(specs)]):
        changed = [index for index in range(first, end) if masks[index].any()]
        chain = Chain(tuple(specs[index] for index in changed), masks[changed])
        for index in range(first, end):
            latest = max(each for each in changed if each <= index)
            yield specs[latest], chain if len(changed) > 1 else None


def _linked(unit: Unit, spec: PixelSpec, chain: Chain | None) -> Unit:
    return replace(unit, pixel_spec=spec, chain=chain)
