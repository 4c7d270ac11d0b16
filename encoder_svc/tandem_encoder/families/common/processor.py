"""Reads the settings of a checkpoint's image processor and video processor."""

import logging
from dataclasses import dataclass

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint, Json
from tandem_core.v1.media_pb2 import DETAIL_LOW, MediaOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Normalisation:
    """Maps an 8-bit value to (value * scale - mean) / std, for red, green and blue."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    scale: float = 1 / 255

    def overridden_by(self, settings: Json) -> "Normalisation":
        def each_channel(name: str, default: tuple[float, ...]) -> tuple[float, ...]:
            value = settings.get(name) or default
            return (value,) * 3 if isinstance(value, int | float) else tuple(value)

        scale = settings.get("rescale_factor") or self.scale
        if settings.get("do_rescale") is False:
            scale = 1.0
        if settings.get("do_normalize") is False:
            return Normalisation((0.0,) * 3, (1.0,) * 3, scale)
        mean = each_channel("image_mean", self.mean)
        return Normalisation(mean, each_channel("image_std", self.std), scale)


SIGLIP = Normalisation((0.5,) * 3, (0.5,) * 3)
CLIP = Normalisation((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def image_settings(checkpoint: Checkpoint, *, required: bool = False) -> Json:
    nested = checkpoint.json("processor_config.json").get("image_processor")
    return nested or checkpoint.json("preprocessor_config.json", required=required)


def video_settings(checkpoint: Checkpoint) -> Json:
    nested = checkpoint.json("processor_config.json").get("video_processor")
    return nested or checkpoint.json("video_preprocessor_config.json") or image_settings(checkpoint)


def warn_of_defaults(assumed: str) -> None:
    log.warning(
        "The model has no preprocessor_config.json, so Tandem assumes %s. If it was trained with "
        "other settings, copy that file from its base model",
        assumed,
    )


def no_size_fits_error(options: MediaOptions, seen_as: str) -> InvalidRequest:
    """The error for size options that no size meets. `seen_as` describes the possible sizes."""
    bounds = {
        field.name: value
        for field, value in options.ListFields()
        if field.name.endswith(("_pixels", "_patch"))
    }
    if options.detail == DETAIL_LOW:
        bounds["detail"] = "low"
    listed = ", ".join(f"{name}={value}" for name, value in bounds.items())
    return InvalidRequest(
        f"No size meets {listed}. This model sees it as {seen_as}.", param=next(iter(bounds), "")
    )
