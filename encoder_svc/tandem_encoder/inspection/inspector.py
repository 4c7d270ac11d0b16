"""Plans and decodes one file after another, as the service would."""

from collections import Counter
from pathlib import Path

from PIL import Image

from tandem_core.model.checkpoint import Json
from tandem_core.v1.encoder_pb2 import OfferedItem
from tandem_encoder.inspection.sheet import ContactSheet, Picture
from tandem_encoder.media.preprocessing import View
from tandem_encoder.planning.planner import FRAMES_PER_BATCH, PlannedItem, Planner
from tandem_encoder.planning.resolution import Budget


class Inspector:
    def __init__(
        self,
        planner: Planner,
        options: OfferedItem,
        budget: Budget,
        frames_folder: Path | None,
        sheet: ContactSheet | None,
    ) -> None:
        self._planner = planner
        self._options = options
        self._budget = budget
        self._frames_folder = frames_folder
        self.sheet = sheet
        self._names_used: Counter[str] = Counter()

    async def inspect(self, path: Path, name: str) -> Json:
        offered = OfferedItem(name=name)
        offered.MergeFrom(self._options)
        [item] = await self._planner.plan([(offered, path)], self._budget)
        probe, arrangement = item.probe, item.arrangement
        report = {
            "kind": probe.kind,
            "width": probe.width,
            "height": probe.height,
            "duration_s": probe.duration_s,
            "timestamps_s": item.timestamps_s,
            "resized_width": arrangement.sizes[-1][0],
            "resized_height": arrangement.sizes[-1][1],
            "tokens": arrangement.rows,
        }
        saved = await self._decode(item)
        return report | ({"frames": saved} if self._frames_folder else {})

    async def _decode(self, item: PlannedItem) -> list[str]:
        """Also when no picture is wanted, since damage shows only here."""
        units, is_video = item.arrangement.units, item.probe.kind == "video"
        sizes, resample = item.arrangement.sizes, units[0].view.resample
        if not (self._frames_folder or self.sheet):
            sizes, resample = ((1, 1),), Image.Resampling.NEAREST
        views = [View((frame,), sizes, resample) for frame in item.probe.frames]
        tiles = [unit.view.crop for unit in units if unit.view.crop]
        stem = self._unused_name(Path(item.offered.name).name[:50])
        saved: list[str] = []
        pictures = []
        for first in range(0, len(views), FRAMES_PER_BATCH):
            batch = views[first : first + FRAMES_PER_BATCH]
            for view, pixels in zip(batch, await self._planner.pixels_of(item, batch), strict=True):
                image = Image.fromarray(pixels[0])
                if self._frames_folder:
                    self._frames_folder.mkdir(parents=True, exist_ok=True)
                    saved.append(str(self._frames_folder / f"{stem}-{len(saved):04}.png"))
                    image.save(saved[-1], compress_level=1)
                if self.sheet:
                    label = f"{view.frames[0].time_s:.2f} s" if is_video else ""
                    pictures.append(Picture.of(image, tiles, label))
        if self.sheet:
            width, height = item.arrangement.sizes[-1]
            title = f"{item.offered.name}: seen at {width}x{height}, {item.arrangement.rows} tokens"
            self.sheet.add(title, pictures)
        return saved

    def _unused_name(self, name: str) -> str:
        """Files from two folders may share a name."""
        self._names_used[name.casefold()] += 1
        count = self._names_used[name.casefold()]
        return name if count == 1 else self._unused_name(f"{name}-{count}")
