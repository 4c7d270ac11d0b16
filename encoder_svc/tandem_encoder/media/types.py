"""The values that the encoder and its media workers send each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from tandem_core.api.media_options import (
    DEFAULT_FRAME_LIMIT,
    DEFAULT_PAGE_LIMIT,
    DEFAULT_PIXEL_LIMIT,
    DEFAULT_SIDE_LIMIT,
)
from tandem_core.errors import MediaTooLarge
from tandem_core.v1.media_pb2 import FrameSampling, MediaOptions

Kind = Literal["image", "video"]
Sampling = Literal["uniform", "keyframes", "motion"]
Size = tuple[int, int]
Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)


@dataclass(frozen=True, slots=True)
class MediaFile:
    path: Path
    # For frames that the user already sampled: the lengths of still images stored back to back.
    frame_sizes: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class FrameOptions:
    """The options that choose a video's frames. Each has its name in MediaOptions."""

    num_frames: int | None = None  # -1 is every frame.
    fps: float | None = None  # -1 is every frame.
    max_frames: int | None = None
    start_s: float | None = None
    end_s: float | None = None
    sampling: Sampling = "uniform"
    verify: bool = False  # Not a user's option. The probe decodes the frames, to avoid lost ones.

    @classmethod
    def from_message(cls, options: MediaOptions) -> Self:
        names = {each.name for each in fields(cls)}
        given = {each.name: value for each, value in options.ListFields() if each.name in names}
        if options.sampling:
            name = FrameSampling.Name(options.sampling)
            given["sampling"] = name.removeprefix("FRAME_SAMPLING_").lower()
        return cls(**given)


@dataclass(frozen=True, slots=True)
class MediaLimits:
    max_pixels: int = DEFAULT_PIXEL_LIMIT
    max_frames: int = DEFAULT_FRAME_LIMIT
    max_side: int = DEFAULT_SIDE_LIMIT
    max_pages: int = DEFAULT_PAGE_LIMIT

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        return cls(*(flags[each.name.replace("max_", "max_media_")] for each in fields(cls)))

    def check_size(self, size: Size) -> None:
        width, height = size
        if width * height > self.max_pixels:
            raise MediaTooLarge(
                f"The picture is {width}x{height}, {width * height:,} pixels, over the limit of "
                f"{self.max_pixels:,}. Send a smaller one, or raise --max-media-pixels."
            )
        if max(size) > self.max_side:
            raise MediaTooLarge(
                f"The picture is {width}x{height}, and a side is over the limit of "
                f"{self.max_side:,} pixels. Send a smaller one, or raise --max-media-side."
            )

    def check_page_count(self, count: int) -> None:
        if count > self.max_pages:
            raise MediaTooLarge(
                f"With it, the request has {count:,} pages, over the limit of {self.max_pages:,}. "
                "Choose fewer with pages, such as 1-10, or raise --max-media-pages."
            )

    def check_frame_count(self, count: int) -> None:
        if count > self.max_frames:
            raise MediaTooLarge(
                f"The options select {count:,} frames, over the limit of {self.max_frames:,}. "
                "Lower num_frames, fps or max_frames, or raise --max-media-frames."
            )


@dataclass(frozen=True, slots=True)
class SeekPoint:
    """Identifies a keyframe's packet, so that it can be recognised after a seek."""

    offset: int | None
    size: int
    timestamp: int | None
    frames_before: int


@dataclass(frozen=True, slots=True)
class SeekPlan:
    """Where to seek in order to decode one frame of a video, and how to recognise the frame."""

    keyframe: SeekPoint
    earlier_keyframe: SeekPoint  # Used if decoding from `keyframe` does not produce the frame.
    pts: int | None  # None if timestamps are unreliable. The frame is then found by counting.
    needs_codec_probe: bool  # True if FFmpeg must decode a picture when it opens the file.
    track: int
    is_verified: bool  # The probe has looked for damage. Otherwise, damage is an error.


@dataclass(frozen=True, slots=True)
class Frame:
    key: int  # The frame's index in the file. It does not depend on the sampling options.
    time_s: float  # Measured from the first frame shown.
    seek_plan: SeekPlan | None = None  # Only in video containers.


@dataclass(frozen=True, slots=True)
class VideoShape:
    """How to display a decoded frame: crop it, make its pixels square, then rotate or flip it."""

    stored_size: Size
    square_size: Size
    matrix: tuple[int, ...]  # The signs of the 2x2 part of FFmpeg's display matrix.
    crop: tuple[int, int, int, int] | None = None


@dataclass(frozen=True, slots=True)
class MediaProbe:
    """What is known of a file before it is decoded: its size, and the frames to use."""

    kind: Kind
    width: int  # As displayed.
    height: int
    duration_s: float | None  # Of the whole video, even with start_s or end_s.
    frames: tuple[Frame, ...]
    limits: MediaLimits = field(default_factory=MediaLimits)  # Pictures can grow mid-stream.
    video_shape: VideoShape | None = None  # Only in video containers.
    warnings: tuple[str, ...] = ()  # What was damaged, skipped or assumed.
    # The names of the conversions that only some files need, such as "deinterlace". They enter the
    # handles, so that no cache confuses these pixels with those of a release that lacks one.
    conversions: tuple[str, ...] = ()
    page: int = 0  # Only for a page of a document: its number from 1, and the pages in the file.
    page_count: int = 0
    is_pdf: bool = False

    @property
    def timestamps_s(self) -> list[float]:
        return [frame.time_s for frame in self.frames] if self.kind == "video" else []
