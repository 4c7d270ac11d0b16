"""Reads a video's frames as a player shows them: upright, in RGB, with square pixels."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.frame_sampling import choose_frames
from tandem_encoder.media.motion import THUMBNAIL_SIZE
from tandem_encoder.media.pixels import Transpose, letterbox, to_rgb, transposed, transposed_size
from tandem_encoder.media.timeline import Indices
from tandem_encoder.media.types import (
    Colour,
    Frame,
    FrameOptions,
    MediaLimits,
    MediaProbe,
    VideoShape,
)
from tandem_encoder.media.video.container import Container, reporting_damage
from tandem_encoder.media.video.decoder import decode_frames
from tandem_encoder.media.video.index import VideoIndex

_TRANSPOSE_FOR_MATRIX: dict[tuple[int, ...], Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def not_an_image_error(path: Path) -> InvalidMedia:
    Container(path).close()  # Raises a more exact error if the file is not a video either.
    return InvalidMedia("The file is a video, not an image. Send it as a video (video_url).")


def probe_video(path: Path, options: FrameOptions, limits: MediaLimits) -> MediaProbe:
    with reporting_damage(), closing(Container(path)) as container:
        codec = container.stream.codec_context
        limits.check_size((codec.width, codec.height))
        index = VideoIndex(container)
        pixel_aspect = float(container.stream.sample_aspect_ratio or 1)
    # Only a decoded picture carries the rotation, and a size that can be trusted.
    first = index.first_picture
    stored_size = (first.width, first.height)
    square_size = (max(1, round(first.width * pixel_aspect)), first.height)
    limits.check_size(square_size)
    shape = VideoShape(stored_size, square_size, _nearest_right_angle(first))

    def frames_at(numbers: Indices) -> tuple[Frame, ...]:
        time_s = index.timeline.time_s
        return tuple(Frame(n, time_s(n), index.seek_plan(n)) for n in numbers.tolist())

    def read_frames(numbers: Indices) -> Iterator[Image.Image]:
        scaler = VideoReformatter()
        size = {"width": THUMBNAIL_SIZE[0], "height": THUMBNAIL_SIZE[1]}
        for picture in decode_frames(path, frames_at(numbers)):
            yield _converted(picture, scaler, format="rgb24", interpolation="AREA", **size)

    frames = frames_at(choose_frames(index.timeline, options, limits, read_frames))
    width, height = transposed_size(square_size, _TRANSPOSE_FOR_MATRIX.get(shape.matrix))
    return MediaProbe("video", width, height, index.timeline.duration_s, frames, limits, shape)


def read_video_frames(
    path: Path, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    shape = probe.video_shape
    assert shape is not None
    converter, transpose = VideoReformatter(), _TRANSPOSE_FOR_MATRIX.get(shape.matrix)
    with reporting_damage(), closing(decode_frames(path, frames)) as decoded:
        for frame in decoded:
            probe.limits.check_size((frame.width, frame.height))
            picture = to_rgb(_as_image(frame, converter), background)
            if picture.size == shape.stored_size and picture.size != shape.square_size:
                picture = picture.resize(shape.square_size)
            picture = transposed(picture, transpose)
            yield letterbox(picture, (probe.width, probe.height), background)


def _as_image(frame: av.VideoFrame, converter: VideoReformatter) -> Image.Image:
    has_alpha = any(component.is_alpha for component in frame.format.components)
    # Without conversion, HDR10 white looks mid grey. HLG is designed to need no conversion.
    hdr10 = (frame.color_trc, frame.color_primaries) == (ColorTrc.SMPTE2084, ColorPrimaries.BT2020)
    return _converted(
        frame,
        converter,
        format="rgba" if has_alpha else "rgb24",
        dst_color_trc=ColorTrc.BT709 if hdr10 else None,
        dst_color_primaries=ColorPrimaries.BT709 if hdr10 else None,
    )


def _converted(frame: av.VideoFrame, converter: VideoReformatter, **target: Any) -> Image.Image:
    try:
        return Image.fromarray(converter.reformat(frame, threads=1, **target).to_ndarray())
    except av.FFmpegError as error:
        raise InvalidMedia(
            f"The video's colours ({frame.format.name}, colour matrix {frame.colorspace}) cannot "
            "be converted to RGB. Encode it again with BT.709 colours."
        ) from error


def _nearest_right_angle(picture: av.VideoFrame) -> tuple[int, ...]:
    """The 2x2 part of the display matrix, reduced to signs."""
    side_data = picture.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return (1, 0, 0, 1)
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    return tuple(np.sign([a, 0, 0, d] if abs(a) >= abs(b) else [0, b, c, 0]).tolist())
