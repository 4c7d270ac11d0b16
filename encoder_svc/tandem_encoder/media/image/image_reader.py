"""Reads an image, an animation, or a list of frames that the user has already sampled."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from PIL import Image

from tandem_core.api import pages
from tandem_core.errors import MediaTooLarge, naming_media_item
from tandem_encoder.media.frame_sampling import DEFAULT_FPS, EVERY_FRAME, choose_frames
from tandem_encoder.media.image import left_out
from tandem_encoder.media.image.document import Document, LostPage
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
        delays = [] if kind == "image" else delays_s(image)
        still = image.probe() if len(delays) > 1 else _probe_one_picture(image)
    if len(delays) > 1:
        return _as_video(file, still, Timeline.from_delays(delays), options)
    return _as_sampled_frames(file, still, 1, options) if kind == "video" else still


def probe_sampled_frames(file: MediaFile, options: FrameOptions, limits: MediaLimits) -> MediaProbe:
    def probe_frame(number: int) -> MediaProbe:
        with _open_sampled_frame(file, number, limits) as image:
            return _probe_one_picture(image)

    first = probe_frame(0)
    probe = _as_sampled_frames(file, first, len(file.frame_sizes), options)
    conversions = set(first.conversions)  # The first frame sets the size of all.
    frames_with: defaultdict[str, list[int]] = defaultdict(list)
    for frame in probe.frames:
        still = probe_frame(frame.key) if frame.key else first
        conversions.update(still.conversions)
        for warning in still.warnings:
            frames_with[warning].append(frame.key + 1)
    warnings = [f"Frame {pages.as_text(each)}: {text}" for text, each in frames_with.items()]
    return replace(probe, warnings=tuple(warnings), conversions=tuple(sorted(conversions)))


@contextmanager
def open_tiff(path: Path, limits: MediaLimits) -> Iterator[Document]:
    with path.open("rb") as stream, open_image(stream, limits) as image:

        def probe_page(number: int) -> MediaProbe:
            try:
                return image.probe(number - 1)
            except (MediaTooLarge, MemoryError):
                raise
            except Exception as error:  # Each of Pillow's decoders has its own exception types.
                raise LostPage from error

        yield Document("TIFF", len(image.pages.directories), probe_page, image.pages.warnings)


def read_image_frames(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    read = _read_sampled_frames if file.frame_sizes else _read_image_file
    for picture in read(file, probe, frames, background):
        yield letterbox(picture, (probe.width, probe.height), background)


def _probe_one_picture(image: OpenImage) -> MediaProbe:
    probe = image.probe()
    return replace(probe, warnings=(*probe.warnings, *left_out.warnings_of(image)))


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
        for frame in frames:
            image.seek(frame.key)
            yield image.picture(background, is_last=frame is frames[-1])


def _read_sampled_frames(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    for frame in frames:
        with _open_sampled_frame(file, frame.key, probe.limits) as image:
            yield image.picture(background, is_last=True)


@contextmanager
def _open_sampled_frame(file: MediaFile, number: int, limits: MediaLimits) -> Iterator[OpenImage]:
    with file.path.open("rb") as stream:
        stream.seek(sum(file.frame_sizes[:number]))
        data = stream.read(file.frame_sizes[number])
    name = f"frame {number + 1} of {len(file.frame_sizes)}"
    with naming_media_item(name), open_image(io.BytesIO(data), limits) as image:
        yield image
