"""Reads an image, an animation, or a list of frames that the user has already sampled."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from PIL import Image

from tandem_core.errors import naming_media_item
from tandem_encoder.media.frame_sampling import DEFAULT_FPS, EVERY_FRAME, choose_frames
from tandem_encoder.media.image.frame_delays import delays_s
from tandem_encoder.media.image.opener import OpenImage, open_image
from tandem_encoder.media.pixels import letterbox
from tandem_encoder.media.timeline import Indices, Timeline
from tandem_encoder.media.types import (
    WHITE,
    Colour,
    Frame,
    FrameOptions,
    Kind,
    MediaFile,
    MediaLimits,
    MediaProbe,
)


def probe_image_file(
    file: MediaFile, kind: Kind | None, options: FrameOptions, limits: MediaLimits
) -> MediaProbe:
    with file.path.open("rb") as stream, open_image(stream, limits) as image:
        image.check_complete()
        delays = [] if kind == "image" else delays_s(image)
    still = MediaProbe("image", *image.size, None, (Frame(0, 0.0),), limits)
    if len(delays) > 1:
        return _as_video(file, still, Timeline.from_delays(delays), options)
    return _as_sampled_frames(file, still, 1, options) if kind == "video" else still


def probe_sampled_frames(file: MediaFile, options: FrameOptions, limits: MediaLimits) -> MediaProbe:
    with _open_sampled_frame(file, 0, limits) as first:
        still = MediaProbe("image", *first.size, None, (Frame(0, 0.0),), limits)
    probe = _as_sampled_frames(file, still, len(file.frame_sizes), options)
    for frame in probe.frames:
        with _open_sampled_frame(file, frame.key, limits) as image:
            image.check_complete()
    return probe


def read_image_frames(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    read = _read_sampled_frames if file.frame_sizes else _read_image_file
    for picture in read(file, probe, frames, background):
        yield letterbox(picture, (probe.width, probe.height), background)


def _as_sampled_frames(
    file: MediaFile, still: MediaProbe, count: int, options: FrameOptions
) -> MediaProbe:
    """For frames that are already sampled, `fps` gives their spacing and drops none of them."""
    fps = options.fps if options.fps and options.fps != EVERY_FRAME else DEFAULT_FPS
    timeline = Timeline.from_delays([1 / fps] * count)
    options = replace(options, fps=None, num_frames=options.num_frames or EVERY_FRAME)
    return _as_video(file, still, timeline, options)


def _as_video(
    file: MediaFile, still: MediaProbe, timeline: Timeline, options: FrameOptions
) -> MediaProbe:
    video = replace(still, kind="video", duration_s=timeline.duration_s)

    def frames_at(numbers: Indices) -> tuple[Frame, ...]:
        return tuple(Frame(number, timeline.time_s(number)) for number in numbers.tolist())

    def read_frames(numbers: Indices) -> Iterator[Image.Image]:
        return read_image_frames(file, video, frames_at(numbers), WHITE)

    chosen = choose_frames(timeline, options, still.limits, read_frames)
    return replace(video, frames=frames_at(chosen))


def _read_image_file(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    with file.path.open("rb") as stream, open_image(stream, probe.limits) as image:
        first = image.pillow.tell()  # A HEIC opens on its main picture, which may not be its first.
        if image.pillow.info.get("default_image"):
            first += 1  # Skip an APNG's default image, which is not part of its animation.
        for frame in frames:
            image.pillow.seek(first + frame.key)
            probe.limits.check_size(image.pillow.size)
            picture = image.picture(background)
            # Copy Pillow's own image, because the next seek overwrites it.
            yield picture.copy() if len(frames) > 1 and picture is image.pillow else picture


def _read_sampled_frames(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    for frame in frames:
        with _open_sampled_frame(file, frame.key, probe.limits) as image:
            yield image.picture(background)


@contextmanager
def _open_sampled_frame(file: MediaFile, number: int, limits: MediaLimits) -> Iterator[OpenImage]:
    with file.path.open("rb") as stream:
        stream.seek(sum(file.frame_sizes[:number]))
        data = stream.read(file.frame_sizes[number])
    name = f"frame {number + 1} of {len(file.frame_sizes)}"
    with naming_media_item(name), open_image(io.BytesIO(data), limits) as image:
        yield image
