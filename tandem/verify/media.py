"""Reads images and videos for transformers, with Pillow and PyAV and not with Tandem's code."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import av
import pillow_heif
from PIL import Image, ImageOps
from transformers.video_utils import VideoMetadata

from tandem_core.errors import StartupError, TandemError
from tandem_core.runtime.pyav import ACCEPT_ANY_TAGS
from tandem_encoder.media.image.colour import is_hdr
from tandem_encoder.media.types import FrameOptions, MediaLimits
from tandem_encoder.media.video.colour import ASSUMED_MATRIX, TONE_MAP
from tandem_encoder.media.video.video_reader import probe_video

# A timestamp may have been rounded to a millisecond.
_SAME_TIME_S = 1e-3
_UNTAGGED = 2


@dataclass(frozen=True, slots=True)
class Clip:
    frames: list[Image.Image]
    metadata: VideoMetadata


def read_image(file: Path | BinaryIO) -> Image.Image:
    pillow_heif.register_heif_opener()
    with Image.open(file) as stored:
        upright = ImageOps.exif_transpose(stored).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def plain_copy(file: Path, scratch: Path) -> Path:
    """Saves the pixels alone. A server applies colour profiles and reads pages, unlike Pillow."""
    try:
        picture = read_image(file)
    except (OSError, ValueError) as error:
        message = f"The reference cannot read {file}: {error}. Try a PNG or a JPEG."
        raise StartupError(message) from error
    copy = Path(tempfile.mkdtemp(dir=scratch), file.name)
    picture.info.clear()
    picture.save(copy, "PNG", compress_level=1)
    return copy


def _matrix_of(frame: av.VideoFrame) -> dict[str, Any]:
    """Players read HD video that has no tag as BT.709. FFmpeg would read it as BT.601."""
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return {"src_colorspace": "ITU709"} if is_hd and frame.colorspace == _UNTAGGED else {}


def server_only_steps(file: Path) -> list[str]:
    """Names what a server does to a video's frames, and `read_clip` does not."""
    try:
        probe = probe_video(file, FrameOptions(num_frames=1), MediaLimits())
    except TandemError:  # An animated image.
        return []
    steps, shape = set(probe.conversions) - {ASSUMED_MATRIX}, probe.video_shape
    assert shape is not None
    a, b, c, d = shape.matrix
    with av.open(file, "r", **ACCEPT_ANY_TAGS) as container:
        stream = container.streams.video[0]
        others = {
            TONE_MAP: is_hdr(stream.codec_context.color_trc),
            "square pixels": stream.sample_aspect_ratio not in (None, 0, 1),
            "mirror": a * d < b * c,
        }
    return sorted(steps.union(name for name, is_done in others.items() if is_done))


def read_clip(file: Path | BinaryIO, timestamps_s: Sequence[float]) -> Clip:
    """Reads the frames at `timestamps_s`. The first frame is at time 0."""
    frames: list[Image.Image] = []
    count, first_s = 0, None
    with av.open(file, "r", **ACCEPT_ANY_TAGS) as container:
        stream = container.streams.video[0]
        rate = float(stream.average_rate or stream.guessed_rate or 1)
        for count, frame in enumerate(container.decode(stream), 1):
            time_s = (count - 1) / rate if frame.pts is None else frame.time
            first_s = time_s if first_s is None else first_s
            for wanted_s in timestamps_s[len(frames) :]:
                if abs(time_s - first_s - wanted_s) > _SAME_TIME_S:
                    break
                picture = Image.fromarray(frame.to_ndarray(format="rgb24", **_matrix_of(frame)))
                frames.append(picture.rotate(frame.rotation, expand=True))
    if len(frames) < len(timestamps_s):
        raise ValueError(f"it has no frame at {timestamps_s[len(frames)]:.3f} s")
    # transformers computes a frame's time from its index. A variable rate needs fractions.
    indices = [round(time_s * rate, 6) for time_s in timestamps_s]
    metadata = VideoMetadata(count, rate, duration=count / rate, frames_indices=indices)  # type: ignore[arg-type]
    return Clip(frames, metadata)
