"""Gives a decoded frame the shape that a player shows: progressive, cropped, square and upright."""

import re

import av
from PIL import Image

from tandem_core.runtime.video import TRANSPOSE_FOR_MATRIX, display_matrix
from tandem_encoder.media.pixels import transposed, transposed_size
from tandem_encoder.media.types import Size, VideoShape
from tandem_encoder.media.video.container import Container

DEINTERLACE, CROP = "deinterlace", "crop"

_PROGRESSIVE = 1  # FFmpeg's higher field orders are all interlaced.


def shape_of(container: Container, first: av.VideoFrame) -> VideoShape:
    """Only a decoded picture carries the rotation, and a size that can be trusted."""
    stored_size = width, height = first.width, first.height
    crop = _container_crop(container, stored_size)
    if crop:
        width, height = crop[2] - crop[0], crop[3] - crop[1]
    pixel_aspect = float(container.stream.sample_aspect_ratio or 1)
    square_size = (max(1, round(width * pixel_aspect)), height)
    return VideoShape(stored_size, square_size, display_matrix(first), crop)


def shown_size(shape: VideoShape) -> Size:
    return transposed_size(shape.square_size, TRANSPOSE_FOR_MATRIX.get(shape.matrix))


def reshaped(picture: Image.Image, shape: VideoShape) -> Image.Image:
    if picture.size == shape.stored_size:
        picture = picture.crop(shape.crop) if shape.crop else picture
        if picture.size != shape.square_size:
            picture = picture.resize(shape.square_size)
    return transposed(picture, TRANSPOSE_FOR_MATRIX.get(shape.matrix))


def is_interlaced(container: Container, first: av.VideoFrame) -> bool:
    return first.interlaced_frame or container.stream.codec_context.field_order > _PROGRESSIVE


def deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    """Stretches the top field to the full height. yadif and bwdif would need more frames."""
    if not frame.interlaced_frame:
        return frame
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base="1",
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
    )
    field, scale = graph.add("field", "top"), graph.add("scale", f"iw:{frame.height}:threads=1")
    graph.link_nodes(source, field, scale, graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()


def _container_crop(container: Container, size: Size) -> tuple[int, int, int, int] | None:
    """An MP4's clean aperture, or Matroska's pixel crop. The decoder applies only the codec's."""
    pattern = r"(?ims)^ {4}Side data:.*^ {6}Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)"
    found = re.search(pattern, container.describe())
    if found is None:
        return None
    left, right, top, bottom = map(int, found.groups())
    is_usable = left + right < size[0] and top + bottom < size[1] and left + right + top + bottom
    return (left, top, size[0] - right, size[1] - bottom) if is_usable else None
