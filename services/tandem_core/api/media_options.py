"""The options that say how an image or a video is turned into pixels.

To add one, add a field to MediaOptions in media.proto and an entry to OPTIONS. The flag, the HTTP
field, the client's keyword and the check of its value all come from that entry.
"""

import enum
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from tandem_core.api import pages
from tandem_core.errors import InvalidRequest
from tandem_core.v1 import media_pb2 as pb
from tandem_core.v1.layout_pb2 import Layout

DEFAULT_PIXEL_LIMIT = 250_000_000  # Phones take photos of 200 megapixels.
DEFAULT_SIDE_LIMIT = 100_000  # Resizing needs memory for each row, however thin the picture is.
DEFAULT_FRAME_LIMIT = 2048
DEFAULT_PAGE_LIMIT = 256

Kind: TypeAlias = pb.MediaKind.ValueType
IMAGE, VIDEO, ANY_KIND = pb.MEDIA_KIND_IMAGE, pb.MEDIA_KIND_VIDEO, pb.MEDIA_KIND_UNSPECIFIED


class Number(NamedTuple):
    proto_type: Literal["int32", "int64", "double"]
    minimum: float
    allows_every_frame: bool = False  # Then -1 is valid too.
    maximum: float = math.inf

    def to_proto(self, value: float) -> float:
        return value

    def problem(self, name: str, value: float) -> str | None:
        if value > self.maximum:
            return f"{name} must be at most {self.maximum:g}, not {value}."
        if self.minimum <= value < math.inf or (self.allows_every_frame and value == -1):
            return None
        minimum = f"{self.minimum:f}".rstrip("0").rstrip(".")
        alternative = ", or -1 for every frame" if self.allows_every_frame else ""
        return f"{name} must be {minimum} or more{alternative}, not {value}."


class Choice(NamedTuple):
    """An enum of the proto. Users write its values in lower case, without the prefix."""

    enum: Any
    default: str | None = None  # What users write for the UNSPECIFIED value, if anything.
    synonyms: Mapping[str, str] = {}  # Other servers' names for its values.

    @property
    def prefix(self) -> str:
        return str(self.enum.Name(0)).removesuffix("UNSPECIFIED")

    @property
    def names(self) -> list[str]:
        return [name.removeprefix(self.prefix).lower() for name in self.enum.keys()[1:]]

    @property
    def spellings(self) -> list[str]:
        return [self.default, *self.names] if self.default else self.names

    def to_proto(self, value: str) -> str | None:
        value = self.synonyms.get(value, value)
        return None if value == self.default else self.prefix + value.upper()

    def problem(self, name: str, value: int) -> str | None:
        if value in self.enum.values():
            return None
        *others, last = self.names
        return f"{name} must be {', '.join(others)} or {last}, not {value}."


class Color:
    def to_proto(self, value: tuple[int, int, int]) -> pb.Color:
        return pb.Color(red=value[0], green=value[1], blue=value[2])

    def problem(self, name: str, value: pb.Color) -> str | None:
        largest = max(value.red, value.green, value.blue)
        return f"A {name}'s values must be from 0 to 255, not {largest}." if largest > 255 else None


class Pages:
    def to_proto(self, value: Any) -> Any:
        """Also takes a number, or a list such as an item's report has."""
        if isinstance(value, list | tuple | range):
            return ",".join(map(str, value))
        return str(value) if isinstance(value, int) else value

    def problem(self, name: str, value: str) -> str | None:
        try:
            pages.ranges_of(value)
        except InvalidRequest as error:
            return str(error)
        return None


class Switch:
    def to_proto(self, value: bool) -> bool:
        return value

    def problem(self, name: str, value: bool) -> None:
        return None


class Http(enum.Flag):
    """The places in an HTTP request that take an option. All but ITEM are vLLM's."""

    ITEM = enum.auto()  # A content part's image_url, video_url or file object.
    PROCESSOR = enum.auto()  # mm_processor_kwargs, and its images_kwargs or videos_kwargs.
    IMAGE_IO = enum.auto()  # media_io_kwargs.image
    VIDEO_IO = enum.auto()  # media_io_kwargs.video


class Option(NamedTuple):
    type: Number | Choice | Color | Pages | Switch
    kind: Kind
    help: str
    http: Http = Http.ITEM
    http_name: str | None = None  # If it differs from the option's name.

    def applies_to(self, kind: Kind) -> bool:
        return kind not in (IMAGE, VIDEO) or self.kind in (kind, ANY_KIND)


OPTIONS = {
    "num_frames": Option(
        Number("int32", 1, allows_every_frame=True),
        VIDEO,
        "The number of frames to sample from each video. -1 is every frame.",
        Http.ITEM | Http.PROCESSOR | Http.VIDEO_IO,
    ),
    "fps": Option(
        Number("double", 1e-6, allows_every_frame=True),
        VIDEO,
        "Frames to sample per second. By default 2, with 4 to 32 frames in all.",
        Http.ITEM | Http.PROCESSOR | Http.VIDEO_IO,
    ),
    "min_pixels": Option(
        Number("int64", 1),
        ANY_KIND,
        "The smallest area of an image or a frame, after resizing.",
        Http.ITEM | Http.PROCESSOR,
    ),
    "max_pixels": Option(
        Number("int64", 1),
        ANY_KIND,
        "The largest area of an image or a frame, after resizing.",
        Http.ITEM | Http.PROCESSOR,
    ),
    **{
        name: Option(
            Number("int64", 1),
            ANY_KIND,
            f"Replaces size.{name} in the checkpoint's processor config.",
            Http.ITEM | Http.PROCESSOR,
        )
        for name in ("shortest_edge", "longest_edge")
    },
    "max_frames": Option(
        Number("int32", 1),
        VIDEO,
        "The most frames to sample from each video.",
        Http.ITEM | Http.PROCESSOR,
    ),
    "start_s": Option(Number("double", 0), VIDEO, "Sample each video from this second."),
    "end_s": Option(Number("double", 0), VIDEO, "Sample each video up to this second."),
    "sampling": Option(Choice(pb.FrameSampling), VIDEO, "How to pick frames. By default, uniform."),
    "reuse_still": Option(
        Switch(),
        VIDEO,
        "Encode only what changes between frames. Faster for a fixed camera, and approximate.",
        Http.ITEM | Http.VIDEO_IO,
    ),
    "reuse_threshold": Option(
        Number("double", 0, maximum=255),
        VIDEO,
        "With --reuse-still, the largest difference out of 255 that is no change. By default 24.",
        Http.ITEM | Http.VIDEO_IO,
    ),
    "detail": Option(
        Choice(pb.Detail, "auto", {"original": "high"}), IMAGE, "low uses one tile per image."
    ),
    "min_dynamic_patch": Option(
        Number("int32", 1), IMAGE, "The fewest tiles in an image.", Http.ITEM | Http.PROCESSOR
    ),
    "max_dynamic_patch": Option(
        Number("int32", 1), IMAGE, "The most tiles in an image.", Http.ITEM | Http.PROCESSOR
    ),
    "pages": Option(Pages(), IMAGE, "The pages to take from each PDF or TIFF, such as 1-3,7."),
    "background": Option(
        Color(),
        ANY_KIND,
        "The colour behind transparent pixels. By default, white.",
        Http.IMAGE_IO,
        http_name="rgba_background_color",
    ),
}


def from_names(given: Mapping[str, Any]) -> pb.MediaOptions:
    """Converts options from the form that users write. Skips None values and unknown keys."""
    fields: dict[str, Any] = {
        name: OPTIONS[name].type.to_proto(value)
        for name, value in given.items()
        if name in OPTIONS and value is not None
    }
    return pb.MediaOptions(**fields)


def merge(layers: Iterable[pb.MediaOptions]) -> pb.MediaOptions:
    """Merges options, such as the server's, the request's and the item's. Later layers win."""
    options = pb.MediaOptions()
    for layer in layers:
        # Both say how many frames to take, so setting either one replaces both inherited values.
        if layer.HasField("num_frames") or layer.HasField("fps"):
            options.ClearField("num_frames")
            options.ClearField("fps")
        # An inherited limit on pixels would win over these.
        if layer.shortest_edge:
            options.ClearField("min_pixels")
        if layer.longest_edge:
            options.ClearField("max_pixels")
        if layer.HasField("background"):
            options.ClearField("background")  # MergeFrom skips channels that are 0.
        options.MergeFrom(layer)
    return options


def only_for(kind: Kind, options: pb.MediaOptions) -> pb.MediaOptions:
    """Returns a copy without the options that are for the other kind of media."""
    kept = merge([options])
    for field, _ in options.ListFields():
        if not OPTIONS[field.name].applies_to(kind):
            kept.ClearField(field.name)  # type: ignore[arg-type]
    return kept


def ignored_reuse(item: Layout | pb.MediaReport) -> bool:
    """For an item with reuse_still. An earlier release drops the option, which it does not know."""
    return item.kind == VIDEO and not item.HasField("computed_share")


def has_edges(*options: pb.MediaOptions) -> bool:
    return any(each.shortest_edge or each.longest_edge for each in options)


def check(options: pb.MediaOptions, kind: Kind) -> None:
    given = {field.name: value for field, value in options.ListFields()}
    for name, value in given.items():
        option = OPTIONS[name]
        if not option.applies_to(kind):
            media = "images" if option.kind == IMAGE else "videos"
            raise InvalidRequest(f"{name} applies to {media} only.", param=name)
        if problem := option.type.problem(name, value):
            raise InvalidRequest(problem, param=name)

    for low, high in (
        ("min_pixels", "max_pixels"),
        ("shortest_edge", "longest_edge"),
        ("min_dynamic_patch", "max_dynamic_patch"),
    ):
        if given.get(low, 0) > given.get(high, math.inf):
            raise InvalidRequest(f"{low} ({given[low]}) is over {high} ({given[high]}).", param=low)
    if options.start_s >= given.get("end_s", math.inf):
        raise InvalidRequest(
            f"end_s ({options.end_s:g}) must be after start_s ({options.start_s:g}).", param="end_s"
        )
