"""How the GLM-V models write images and videos in a prompt."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Devices, Tower, Unit
from tandem_encoder.families.common.processor import CLIP, image_settings
from tandem_encoder.families.dynamic_resolution.layout import (
    DynamicResolutionFamily,
    FamilyDefaults,
    Grid,
    Pair,
)
from tandem_encoder.families.dynamic_resolution.smart_resize import PixelBounds
from tandem_encoder.media.types import MediaProbe

if TYPE_CHECKING:
    from tandem_compute.loading.weights import Weights
    from tandem_compute.ops import Ops

_IMAGE_START, _IMAGE_END = "<|begin_of_image|>", "<|end_of_image|>"
_VIDEO_START, _VIDEO_END = "<|begin_of_video|>", "<|end_of_video|>"


class GLM(DynamicResolutionFamily):
    defaults = FamilyDefaults(
        patch_size=14,
        normalisation=CLIP,
        image_bounds=PixelBounds(12544, 9633792, is_for_clip=True),  # An image is two frames here.
        video_bounds=PixelBounds(12544, 47040000, is_for_clip=True),
        around_image=(_IMAGE_START, _IMAGE_END),
        image_marker=f"{_IMAGE_START}<|image|>{_IMAGE_END}",
        video_marker=f"{_VIDEO_START}<|video|>{_VIDEO_END}",
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._placeholder = self._token_id("image_token_id")
        # GLM-4.6V writes "1.5 seconds". Only its processor class tells it from earlier models.
        settings = checkpoint.json("processor_config.json") | image_settings(checkpoint)
        self._writes_seconds = settings.get("processor_class") == "Glm46VProcessor"

    def placeholder_token_id(self, probe: MediaProbe) -> int:
        return self._placeholder  # Video frames use the image placeholder too.

    def load_tower(self, weights: "Weights", ops: "Ops", devices: Devices = ()) -> Tower:
        from tandem_encoder.families.glm.tower import GLMTower

        return GLMTower(self._vision, self.width, self._normalisation, weights, ops, devices)

    def _video(
        self, pairs: list[Pair], grid: Grid, probe: MediaProbe, options: MediaOptions
    ) -> Iterator[str | Unit]:
        yield _VIDEO_START
        for pair in pairs:
            time = f"{pair[0].time_s:.1f} seconds" if self._writes_seconds else int(pair[0].time_s)
            yield from (_IMAGE_START, grid.unit(pair), f"{_IMAGE_END}{time}")
        yield _VIDEO_END
