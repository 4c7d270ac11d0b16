"""Converts arrays of pixels to PIL images. numpy is imported only if the caller gives an array."""

from PIL import Image

from tandem.client.inputs import Array
from tandem_core.errors import InvalidRequest


def is_video(array: Array) -> bool:
    return len(array.shape) == 4


def image_of(array: Array) -> Image.Image:
    import numpy as np

    try:
        pixels = np.asarray(array)
    except (TypeError, RuntimeError) as error:  # Such as a tensor that is on a GPU.
        raise InvalidRequest(f"The array cannot be read: {error}") from error
    # Floats can run to 1, run to 255 or be normalized, and a wrong guess would go unnoticed.
    if pixels.dtype != np.uint8:
        raise InvalidRequest(
            f"An array's pixels must be uint8, not {pixels.dtype}. Scale them to run from 0 to "
            "255, and convert them."
        )
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and pixels.shape[0] in (1, 3):
        pixels = pixels.transpose(1, 2, 0)  # torch puts the channels first.
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise InvalidRequest(
            f"An array of shape {pixels.shape} is not an image. Give (height, width, channels) "
            "with 1, 3 or 4 channels, or (frames, height, width, channels) for a video."
        )
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2:] == (1,) else pixels)
