"""Reads media in two steps. `probe` is fast and chooses the frames. `read_frames` decodes them."""

from collections.abc import Iterator, Sequence

from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_encoder.media import formats
from tandem_encoder.media.image import image_reader
from tandem_encoder.media.types import (
    Colour,
    Frame,
    FrameOptions,
    Kind,
    MediaFile,
    MediaLimits,
    MediaProbe,
)
from tandem_encoder.media.video import video_reader


def probe(
    file: MediaFile, kind: Kind | None, options: FrameOptions, limits: MediaLimits
) -> MediaProbe:
    """With no `kind`, an animation is a video, and a file of several pages is an image."""
    if file.frame_sizes:
        if kind == "image":
            raise InvalidMedia("A list of frames is not an image. Send it as a video (video_url).")
        return image_reader.probe_sampled_frames(file, options, limits)
    try:
        with file.path.open("rb") as stream:
            formats.check_complete(stream)
            image_format = formats.image_format(stream)
            if image_format == "JPEG" and kind != "image":
                formats.refuse_bare_mjpeg(stream)
    except OSError as error:
        raise InvalidMedia(f"The file cannot be read: {error.strerror}.") from error
    if image_format:
        return image_reader.probe_image_file(file, kind, options, limits)
    if kind == "image":
        raise video_reader.not_an_image_error(file.path)
    return video_reader.probe_video(file.path, options, limits)


def read_frames(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    """Yields an upright RGB picture of the probed size for each frame. `frames` must ascend."""
    if probe.video_shape is None:
        return image_reader.read_image_frames(file, probe, frames, background)
    return video_reader.read_video_frames(file.path, probe, frames, background)
