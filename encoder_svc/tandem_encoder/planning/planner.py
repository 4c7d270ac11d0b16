"""From media and options to layouts. `tandem inspect` plans with the same code as the service."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tandem_core.api import media_options
from tandem_core.errors import naming
from tandem_core.v1 import layout_pb2, media_pb2
from tandem_core.v1.encoder_pb2 import OfferedItem
from tandem_encoder.families.common.base import Arrangement, Family
from tandem_encoder.media import reader
from tandem_encoder.media.preprocessing import Pixels, View, render
from tandem_encoder.media.types import (
    WHITE,
    Colour,
    FrameOptions,
    Kind,
    MediaFile,
    MediaLimits,
    MediaProbe,
    Sampling,
)
from tandem_encoder.media.workers import Workers
from tandem_encoder.planning.resolution import Budget, Claim

FRAMES_PER_BATCH = 8  # For one call to a worker, which bounds its memory and its time.

_KINDS: dict[int, Kind] = {media_pb2.MEDIA_KIND_IMAGE: "image", media_pb2.MEDIA_KIND_VIDEO: "video"}
_SAMPLINGS: dict[int, Sampling] = {
    media_pb2.FRAME_SAMPLING_KEYFRAMES: "keyframes",
    media_pb2.FRAME_SAMPLING_MOTION: "motion",
}


@dataclass(frozen=True, slots=True, eq=False)
class PlannedItem:
    offered: OfferedItem
    file: MediaFile
    probe: MediaProbe
    arrangement: Arrangement

    @property
    def background(self) -> Colour:
        options = _options_of(self.offered, self.probe)
        chosen = options.background
        return (chosen.red, chosen.green, chosen.blue) if options.HasField("background") else WHITE

    @property
    def timestamps_s(self) -> list[float]:
        return [frame.time_s for frame in self.probe.frames if self.probe.kind == "video"]

    def identity(self, scope: bytes) -> bytes:
        """What all its handles have in common. `scope` stands for the namespace and the model."""
        return _digest(scope, self.offered.source.digest, self.file.frame_sizes, self.background)


class Planner:
    def __init__(self, family: Family, workers: Workers, limits: MediaLimits) -> None:
        self._family = family
        self._workers = workers
        self._limits = limits

    async def plan(
        self, items: Sequence[tuple[OfferedItem, Path]], budget: Budget
    ) -> list[PlannedItem]:
        surveyed, claims = [], []
        for item, path in items:
            with naming(item.name):
                file = MediaFile(path, tuple(item.frame_sizes))
                probe = await self._probe(item, file)
                options = _options_of(item, probe)
                claims.append(Claim.of(item.name, self._family, probe, options))
                surveyed.append((item, file, probe))
            budget.refuse_hopeless(claims)
        chosen = budget.fit(claims)
        return [PlannedItem(*found, best) for found, best in zip(surveyed, chosen, strict=True)]

    async def pixels_of(self, item: PlannedItem, views: Sequence[View]) -> list[Pixels]:
        with naming(item.offered.name):
            return await self._workers.run(render, item.file, item.probe, item.background, views)

    def layout_of(
        self, item: PlannedItem, scope: bytes, dtype: layout_pb2.DType.ValueType
    ) -> layout_pb2.Layout:
        family, is_video = self._family, item.probe.kind == "video"
        width, height = item.arrangement.sizes[-1]
        layout = layout_pb2.Layout(
            slot=item.arrangement.slot,
            kind=media_pb2.MEDIA_KIND_VIDEO if is_video else media_pb2.MEDIA_KIND_IMAGE,
            width=width,
            height=height,
            timestamps_s=item.timestamps_s,
            duration_s=item.probe.duration_s if is_video else None,
        )
        identity = item.identity(scope)
        for segment in item.arrangement.segments:
            if isinstance(segment, str):
                layout.segments.add(text=segment)
                continue
            span = layout_pb2.Span(
                handle=_digest(identity, segment.view.identity),
                shape=layout_pb2.EmbeddingShape(
                    rows=segment.rows, planes=family.planes, width=family.width, dtype=dtype
                ),
                placeholder_token_id=family.placeholder_token_id(item.probe),
                positions=segment.positions,
                advance=segment.rows if segment.advance is None else segment.advance,
            )
            layout.segments.add(span=span)
        return layout

    async def _probe(self, item: OfferedItem, file: MediaFile) -> MediaProbe:
        media_options.check(item.image_options, media_pb2.MEDIA_KIND_IMAGE)
        media_options.check(item.video_options, media_pb2.MEDIA_KIND_VIDEO)
        given = {field.name: value for field, value in item.video_options.ListFields()}
        frames = FrameOptions(
            num_frames=given.get("num_frames"),
            fps=given.get("fps"),
            max_frames=given.get("max_frames"),
            start_s=given.get("start_s"),
            end_s=given.get("end_s"),
            sampling=_SAMPLINGS.get(item.video_options.sampling, "uniform"),
        )
        kind = _KINDS.get(item.kind)
        return await self._workers.run(reader.probe, file, kind, frames, self._limits)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _options_of(item: OfferedItem, probe: MediaProbe) -> media_pb2.MediaOptions:
    return item.video_options if probe.kind == "video" else item.image_options
