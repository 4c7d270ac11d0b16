"""Rules for a video's track and rotation. The encoder and the commands must agree on them."""

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

# The keys are values of `display_matrix`. Any other value leaves a frame as it is.
TRANSPOSE_FOR_MATRIX: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def video_tracks(container: InputContainer) -> list[av.VideoStream]:
    """Leaves out cover art and thumbnails, which FFmpeg also lists as video."""
    artwork = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & artwork]


def decodable_tracks(container: InputContainer) -> list[av.VideoStream]:
    return [stream for stream in video_tracks(container) if stream.codec_context is not None]


def track_rank(stream: av.VideoStream) -> tuple[bool, int]:
    """The default track ranks highest, and then the largest."""
    codec = stream.codec_context
    return Disposition.default in stream.disposition, codec.width * codec.height


def display_matrix(frame: av.VideoFrame) -> tuple[int, ...]:
    """The signs of the matrix's 2x2 part, for the nearest right angle."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return (1, 0, 0, 1)
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    return tuple(np.sign([a, 0, 0, d] if abs(a) >= abs(b) else [0, b, c, 0]).tolist())
