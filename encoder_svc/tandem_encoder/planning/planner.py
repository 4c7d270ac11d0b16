"""Turns media files and options into layouts. The service and `tandem inspect` both use it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from tandem_core.api import media_options
from tandem_core.errors import InvalidMedia, InvalidRequest, naming_media_item
from tandem_core.v1 import layout_pb2, media_pb2
from tandem_core.v1.encoder_pb2 import OfferedItem
from tandem_encoder.families.common.base import Family, MediaLayout
from tandem_encoder.families.common.chain import Chain
from tandem_encoder.media import reader
from tandem_encoder.media.preprocessing import (
    Pixels,
    PixelSpec,
    in_batches,
    preprocess,
    preprocess_cells,
)
from tandem_encoder.media.types import (
    WHITE,
    Colour,
    FrameOptions,
    Kind,
    MediaFile,
    MediaLimits,
    MediaProbe,
)
from tandem_encoder.media.workers import WorkerPool
from tandem_encoder.planning.resolution import MediaTokenLimit, ResolutionChoice
from tandem_encoder.planning.reuse import ReusePlanner

_KINDS: dict[int, Kind] = {media_pb2.MEDIA_KIND_IMAGE: "image", media_pb2.MEDIA_KIND_VIDEO: "video"}


@dataclass(frozen=True, slots=True, eq=False)
class PlannedItem:
    """An image, a video or a page whose frames and resolution have been chosen."""

    name: str
    digest: bytes
    background: Colour
    file: MediaFile
    probe: MediaProbe
    layout: MediaLayout

    @property
    def for_reading(self) -> tuple[MediaFile, MediaProbe, Colour]:
        """Leaves out the frames, which the event loop would otherwise pickle for every batch."""
        return self.file, replace(self.probe, frames=()), self.background


@dataclass
class Planner:
    family: Family
    workers: WorkerPool
    limits: MediaLimits

    def __post_init__(self) -> None:
        self.reuse = ReusePlanner(self.family, self.workers.count)

    async def plan(
        self,
        items: Sequence[tuple[OfferedItem, Path]],
        token_limit: MediaTokenLimit,
        *,
        verify: bool = False,
    ) -> list[list[PlannedItem]]:
        """Each item gets a list. It has one entry, or one for each page of a document.

        With `verify`, a video's frames are decoded now, so that the plan can avoid damaged ones.
        """
        probed, choices, lengths = [], [], []
        page_count = 0
        for item, path in items:
            file = MediaFile(path, tuple(item.frame_sizes))
            with naming_media_item(item.name):
                probes = await self._probe(item, file, verify)
                page_count += len(probes) if probes[0].page else 0
                self.limits.check_page_count(page_count)
            lengths.append(len(probes))
            for probe in probes:
                name = f"{item.name}, page {probe.page}" if probe.page else item.name
                options = item.video_options if probe.kind == "video" else item.image_options
                with naming_media_item(name):
                    choices.append(ResolutionChoice(name, self.family, probe, options))
                probed.append((name, item.source.digest, _background(options), file, probe))
            # If these items cannot fit at their lowest resolution, the others need not be read.
            token_limit.check_context(sum(choice.candidates[-1].rows for choice in choices))
        layouts = token_limit.fit(choices)
        planned = (PlannedItem(*item, layout) for item, layout in zip(probed, layouts, strict=True))
        pages_of_items = [list(islice(planned, length)) for length in lengths]
        try:
            for (item, _), pages in zip(items, pages_of_items, strict=True):
                if pages[0].probe.kind == "video":
                    pages[0] = await self._with_reuse(pages[0], item.video_options)
        except InvalidMedia:
            if verify:
                raise
            # Comparing the frames has shown damage. Other frames may avoid it.
            return await self.plan(items, token_limit, verify=True)
        return pages_of_items

    async def _with_reuse(self, item: PlannedItem, options: media_pb2.MediaOptions) -> PlannedItem:
        if options.HasField("reuse_threshold") and not options.HasField("reuse_still"):
            raise InvalidRequest("reuse_threshold needs reuse_still.", param="reuse_threshold")
        if not options.reuse_still:
            return item
        # Each namespace has its own copy of a file, so the path keeps namespaces apart.
        source = _digest(item.file, item.digest, item.background, item.probe.conversions)
        layout = await self.reuse.plan(item.layout, options, source, partial(self.pixels_of, item))
        return replace(item, layout=layout)

    async def pixels_of(self, item: PlannedItem, specs: Sequence[PixelSpec]) -> list[Pixels]:
        with naming_media_item(item.name):
            return await self.workers.run(preprocess, *item.for_reading, specs)

    async def cells_of(self, item: PlannedItem, chain: Chain) -> Pixels:
        source, cell = item.for_reading, self.family.cell
        parts, masks = [], chain.masks
        for specs in in_batches(chain.specs):
            own, masks = masks[: len(specs)], masks[len(specs) :]
            with naming_media_item(item.name):
                parts.append(await self.workers.run(preprocess_cells, *source, specs, own, cell))
        return np.concatenate(parts, axis=1)

    def layout_message(
        self, pages: Sequence[PlannedItem], scope: bytes, dtype: layout_pb2.DType.ValueType
    ) -> layout_pb2.Layout:
        """Takes one item's list from `plan`. `scope` identifies the namespace and the model."""
        probe, layout = pages[0].probe, pages[0].layout
        is_video = probe.kind == "video"
        message = layout_pb2.Layout(
            slot=layout.slot,
            kind=media_pb2.MEDIA_KIND_VIDEO if is_video else media_pb2.MEDIA_KIND_IMAGE,
            width=layout.sizes[-1][0],
            height=layout.sizes[-1][1],
            timestamps_s=probe.timestamps_s,
            duration_s=probe.duration_s if is_video else None,
            warnings=[warning for page in pages for warning in page.probe.warnings],
            page_count=probe.page_count or None,
            computed_share=layout.computed_share,
            knows_edges=True,
        )
        for page in pages:
            self._add_segments(message, page, scope, dtype)
            if page.probe.page:
                message.pages.add(number=page.probe.page, segment_count=len(page.layout.segments))
        return message

    def _add_segments(
        self,
        message: layout_pb2.Layout,
        item: PlannedItem,
        scope: bytes,
        dtype: layout_pb2.DType.ValueType,
    ) -> None:
        """Gives each unit a handle: a hash of everything that affects the unit's embedding."""
        family, source = self.family, (item.digest, item.file.frame_sizes)
        item_hash = _digest(scope, *source, item.background, *item.probe.conversions)
        for segment in item.layout.segments:
            if isinstance(segment, str):
                message.segments.add(text=segment)
                continue
            chain = [segment.chain.identity] if segment.chain else []
            span = layout_pb2.Span(
                handle=_digest(item_hash, segment.pixel_spec.identity, *chain),
                shape=layout_pb2.EmbeddingShape(
                    rows=segment.rows, planes=family.planes, width=family.width, dtype=dtype
                ),
                placeholder_token_id=family.placeholder_token_id(item.probe),
                positions=segment.positions,
                advance=segment.rows if segment.advance is None else segment.advance,
            )
            message.segments.add(span=span)

    async def _probe(self, item: OfferedItem, file: MediaFile, verify: bool) -> list[MediaProbe]:
        media_options.check(item.image_options, media_pb2.MEDIA_KIND_IMAGE)
        media_options.check(item.video_options, media_pb2.MEDIA_KIND_VIDEO)
        kind, options = _KINDS.get(item.kind), FrameOptions.from_message(item.video_options)
        options, pages = replace(options, verify=verify), item.image_options.pages
        return await self.workers.run(reader.probe_item, file, kind, options, pages, self.limits)


def _digest(*parts: object) -> bytes:
    """Hashes a repr, so changing a part's type, even from list to tuple, changes every handle."""
    return hashlib.sha256(repr(parts).encode()).digest()


def _background(options: media_pb2.MediaOptions) -> Colour:
    colour = options.background
    return (colour.red, colour.green, colour.blue) if options.HasField("background") else WHITE
