"""Checking media options, and laying an item's own over the request's and the server's."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from tandem_core.errors import InvalidRequest
from tandem_core.v1 import media_pb2 as pb

DEFAULT_PIXEL_LIMIT = 250_000_000  # Phones take photos of 200 megapixels.
DEFAULT_FRAME_LIMIT = 2048

_IMAGE_ONLY = {"detail", "min_dynamic_patch", "max_dynamic_patch"}
_VIDEO_ONLY = {"num_frames", "fps", "max_frames", "start_s", "end_s", "sampling"}
_COUNTS = {"min_dynamic_patch", "max_dynamic_patch", "min_pixels", "max_pixels", "max_frames"}


def from_names(given: Mapping[str, Any]) -> pb.MediaOptions:
    """Picks out the options, as users spell them, from among other values."""
    known = pb.MediaOptions.DESCRIPTOR.fields_by_name
    fields = {name: value for name, value in given.items() if name in known and value is not None}
    if (detail := fields.pop("detail", "auto")) != "auto":
        fields["detail"] = f"DETAIL_{detail.upper()}"
    if sampling := fields.get("sampling"):
        fields["sampling"] = f"FRAME_SAMPLING_{sampling.upper()}"
    if colour := fields.get("background"):
        fields["background"] = pb.Color(red=colour[0], green=colour[1], blue=colour[2])
    return pb.MediaOptions(**fields)


def layered(layers: Iterable[pb.MediaOptions]) -> pb.MediaOptions:
    """Later layers win."""
    options = pb.MediaOptions()
    for layer in layers:
        # Both say how many frames to take, so setting either overrules an inherited other.
        if layer.HasField("num_frames") or layer.HasField("fps"):
            options.ClearField("num_frames")
            options.ClearField("fps")
        if layer.HasField("background"):
            options.ClearField("background")  # A merge would keep the old value of each 0.
        options.MergeFrom(layer)
    return options


def only_for(kind: pb.MediaKind.ValueType, options: pb.MediaOptions) -> pb.MediaOptions:
    """The options that apply if an item, of a kind not yet known, turns out to be `kind`."""
    kept = layered([options])
    for name in _foreign_to(kind):
        kept.ClearField(name)  # type: ignore[arg-type]
    return kept


def check(options: pb.MediaOptions, kind: pb.MediaKind.ValueType) -> None:
    given = {field.name: value for field, value in options.ListFields()}
    for name, value in given.items():
        if name in _foreign_to(kind):
            owner = "images" if name in _IMAGE_ONLY else "videos"
            raise InvalidRequest(f"{name} applies to {owner} only.", param=name)
        if wanted := _what_is_wanted_instead(name, value):
            raise InvalidRequest(f"{name} must be {wanted}, not {value}.", param=name)

    for low, high in (("min_pixels", "max_pixels"), ("min_dynamic_patch", "max_dynamic_patch")):
        if given.get(low, 0) > given.get(high, math.inf):
            raise InvalidRequest(f"{low} ({given[low]}) is over {high} ({given[high]}).", param=low)
    if options.start_s >= given.get("end_s", math.inf):
        raise InvalidRequest(
            f"end_s ({options.end_s:g}) must be after start_s ({options.start_s:g}).", param="end_s"
        )
    background = options.background
    if (brightest := max(background.red, background.green, background.blue)) > 255:
        raise InvalidRequest(
            f"A background's values must be from 0 to 255, not {brightest}.", param="background"
        )


def _foreign_to(kind: pb.MediaKind.ValueType) -> set[str]:
    return {pb.MEDIA_KIND_IMAGE: _VIDEO_ONLY, pb.MEDIA_KIND_VIDEO: _IMAGE_ONLY}.get(kind, set())


def _what_is_wanted_instead(name: str, value: float) -> str | None:
    match name:
        case "num_frames" if value < 1 and value != -1:
            return "1 or more, or -1 for every frame"
        case "fps" if not 1e-6 <= value < math.inf and value != -1:
            return "0.000001 or more, or -1 for every frame"
        case "start_s" | "end_s" if not 0 <= value < math.inf:
            return "0 or more"
        case "detail" if value not in pb.Detail.values():
            return "low or high"
        case "sampling" if value not in pb.FrameSampling.values():
            return "uniform, keyframes or motion"
        case _ if name in _COUNTS and value < 1:
            return "1 or more"
    return None
