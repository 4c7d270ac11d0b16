"""What passes between the encoder and its media workers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tandem_core.api.media_options import DEFAULT_FRAME_LIMIT, DEFAULT_PIXEL_LIMIT
from tandem_core.errors import MediaTooLarge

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
    num_frames: int | None = None  # -1 is every frame.
    fps: float | None = None  # So is -1 here.
    max_frames: int | None = None
    start_s: float | None = None
    end_s: float | None = None
    sampling: Sampling = "uniform"


@dataclass(frozen=True, slots=True)
class MediaLimits:
    max_pixels: int = DEFAULT_PIXEL_LIMIT
    max_frames: int = DEFAULT_FRAME_LIMIT

    def check_size(self, size: Size) -> None:
        width, height = size
        if width * height > self.max_pixels:
            raise MediaTooLarge(
                f"The picture is {width}x{height}, {width * height:,} pixels, over the limit of "
                f"{self.max_pixels:,}. Send a smaller one, or raise --max-media-pixels."
            )

    def check_frame_count(self, count: int) -> None:
        if count > self.max_frames:
            raise MediaTooLarge(
                f"The options select {count:,} frames, over the limit of {self.max_frames:,}. "
                "Lower num_frames, fps or max_frames, or raise --max-media-frames."
            )


@dataclass(frozen=True, slots=True)
class SeekPoint:
    """A keyframe's packet, described well enough to be recognised after a seek."""

    offset: int | None
    size: int
    timestamp: int | None
    frames_before: int


@dataclass(frozen=True, slots=True)
class Route:
    """How a decoder reaches one frame of a video."""

    keyframe: SeekPoint
    earlier_keyframe: SeekPoint  # For when `keyframe` alone is not enough to start from.
    pts: int | None  # None where timestamps are unreliable, and the frame is found by counting.
    probe: bool  # Whether opening the file must decode a picture to set the decoder up.


@dataclass(frozen=True, slots=True)
class Frame:
    key: int  # The picture's number in the file, whatever options chose it.
    time_s: float  # From the first frame shown.
    route: Route | None = None  # Only in video containers.


@dataclass(frozen=True, slots=True)
class VideoShape:
    """What a player does to a decoded picture: it makes the pixels square, then turns it."""

    stored_size: Size
    square_size: Size
    matrix: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class MediaProbe:
    kind: Kind
    width: int  # As displayed.
    height: int
    duration_s: float | None  # Of the whole source, whatever the window.
    frames: tuple[Frame, ...]
    limits: MediaLimits = field(default_factory=MediaLimits)  # Pictures can grow mid-stream.
    video_shape: VideoShape | None = None  # Only in video containers.
