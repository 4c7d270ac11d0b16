"""How the GLM-V models write images and videos in a prompt."""

from collections.abc import Iterator

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.v1.media_pb2 import MediaOptions
from tandem_encoder.families.common.base import Unit
from tandem_encoder.families.common.processor import image_settings
from tandem_encoder.families.dynamic_resolution.layout import DynamicResolutionFamily, Grid, Pair
from tandem_encoder.families.dynamic_resolution.smart_resize import PixelBounds
from tandem_encoder.media.types import MediaProbe

_IMAGE_START, _IMAGE_END = "<|begin_of_image|>", "<|end_of_image|>"
_VIDEO_START, _VIDEO_END = "<|begin_of_video|>", "<|end_of_video|>"


class GLM(DynamicResolutionFamily):
    tower_class = "glm.tower:GLMTower"
    around_image = _IMAGE_START, _IMAGE_END
    image_marker = f"{_IMAGE_START}<|image|>{_IMAGE_END}"
    video_marker = f"{_VIDEO_START}<|video|>{_VIDEO_END}"
    default_image_bounds = PixelBounds(12544, 9633792, is_for_clip=True)  # An image is two frames.
    default_video_bounds = PixelBounds(12544, 47040000, is_for_clip=True)

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # GLM-4.6V writes "1.5 seconds". It differs from earlier models only in its processor class.
        settings = checkpoint.json("processor_config.json") | image_settings(checkpoint)
        self._writes_seconds = settings.get("processor_class") == "Glm46VProcessor"

    def _video(
        self, pairs: list[Pair], grid: Grid, probe: MediaProbe, options: MediaOptions
    ) -> Iterator[str | Unit]:
        yield _VIDEO_START
        for pair in pairs:
            time = f"{pair[0].time_s:.1f} seconds" if self._writes_seconds else int(pair[0].time_s)
            yield from (_IMAGE_START, grid.unit(pair), f"{_IMAGE_END}{time}")
        yield _VIDEO_END
