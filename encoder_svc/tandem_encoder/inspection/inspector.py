"""Plans and decodes files for `tandem inspect`, with the same code as the service."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_core.model.checkpoint import Json
from tandem_core.v1.encoder_pb2 import OfferedItem
from tandem_encoder.inspection.sheet import ContactSheet, thumbnail_of
from tandem_encoder.media.preprocessing import FRAMES_PER_BATCH, PixelSpec
from tandem_encoder.planning.planner import PlannedItem, Planner
from tandem_encoder.planning.resolution import MediaTokenLimit


@dataclass
class Inspector:
    planner: Planner
    options: Mapping[str, Any]  # The image_options and video_options of an OfferedItem.
    token_limit: MediaTokenLimit
    frames_folder: Path | None
    sheet: ContactSheet | None
    _names_used: Counter[str] = field(default_factory=Counter)

    async def inspect(self, path: Path, name: str) -> Json:
        offered = [(OfferedItem(name=name, **self.options), path)]
        [pages] = await self.planner.plan(offered, self.token_limit)
        stem = self._unused_name(Path(name).name[:50])
        try:
            return await self._report(pages, stem)
        except InvalidMedia:
            if pages[0].probe.kind != "video":
                raise
        # As in the gateway, damage that only decoding shows leads to a second plan.
        [pages] = await self.planner.plan(offered, self.token_limit, verify=True)
        return await self._report(pages, stem)

    async def _report(self, pages: list[PlannedItem], stem: str) -> Json:
        probe, layout = pages[0].probe, pages[0].layout
        report: Json = {
            "kind": probe.kind,
            "width": probe.width,
            "height": probe.height,
            "duration_s": probe.duration_s,
            "timestamps_s": probe.timestamps_s,
            "resized_width": layout.sizes[-1][0],
            "resized_height": layout.sizes[-1][1],
            "tokens": sum(page.layout.rows for page in pages),
            "warnings": [warning for page in pages for warning in page.probe.warnings],
            "pages": [page.probe.page for page in pages if page.probe.page],
            "page_count": probe.page_count or None,
            "computed_share": layout.computed_share and round(layout.computed_share, 4),
        }
        saved = [file for page in pages for file in await self._decode(page, stem)]
        if self.frames_folder:
            report["frames"] = saved
        return report

    async def _decode(self, item: PlannedItem, stem: str) -> list[str]:
        """Returns the paths of the saved frames. Decodes even if none is saved, to find damage."""
        units, is_video = item.layout.units, item.probe.kind == "video"
        sizes, resample = item.layout.sizes, units[0].pixel_spec.resample
        if not (self.frames_folder or self.sheet):
            sizes, resample = ((1, 1),), Image.Resampling.NEAREST
        specs = [PixelSpec((frame,), sizes, resample) for frame in item.probe.frames]
        tiles = [unit.pixel_spec.crop for unit in units if unit.pixel_spec.crop]
        saved: list[str] = []
        pictures = []
        for first in range(0, len(specs), FRAMES_PER_BATCH):
            batch = specs[first : first + FRAMES_PER_BATCH]
            for spec, pixels in zip(batch, await self.planner.pixels_of(item, batch), strict=True):
                image = Image.fromarray(pixels[0])
                if self.frames_folder:
                    self.frames_folder.mkdir(parents=True, exist_ok=True)
                    number = item.probe.page or len(saved)
                    saved.append(str(self.frames_folder / f"{stem}-{number:04}.png"))
                    image.save(saved[-1], compress_level=1)
                if self.sheet:
                    label = f"{spec.frames[0].time_s:.2f} s" if is_video else ""
                    pictures.append((thumbnail_of(image, tiles), label))
        if self.sheet:
            width, height = item.layout.sizes[-1]
            title = f"{item.name}: seen at {width}x{height}, {item.layout.rows} tokens"
            self.sheet.add(title, pictures)
        return saved

    def _unused_name(self, name: str) -> str:
        """Adds a number to a repeated name. Files from two folders can have the same name."""
        self._names_used[name.casefold()] += 1
        count = self._names_used[name.casefold()]
        return name if count == 1 else self._unused_name(f"{name}-{count}")
