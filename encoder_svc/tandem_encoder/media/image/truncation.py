"""Measures how much is left of a JPEG or a PNG that ends early, and refuses too little."""

import io

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from tandem_encoder.media.image import headers

END_OF_JPEG = b"\xff\xd9"
LEAST_SHARE = 2 / 3
_FILL_LEVELS = (127, 128)  # libjpeg makes missing blocks grey. Pillow inverts that in CMYK.


def lacks_end_marker(jpeg: bytes) -> bool:
    if jpeg.endswith(END_OF_JPEG):
        return False
    first_scan = next(headers.jpeg_scans(jpeg), None)
    return first_scan is not None and jpeg.find(END_OF_JPEG, first_scan) < 0


def with_end_marker(jpeg: bytes) -> bytes:
    # A download that stopped can leave zeros, which would be decoded as a picture.
    return (jpeg.rstrip(b"\0") if jpeg.endswith(bytes(16)) else jpeg) + END_OF_JPEG


def jpeg_warning(ended: bytes) -> str:
    """Takes a JPEG that was given an end marker. Raises if too little of it is there."""
    image = JpegImageFile(io.BytesIO(ended))
    image.draft(None, (1, 1))  # One pixel for each block.
    image.load()
    if image.info.get("progressive"):
        if not headers.has_last_luma_scans(ended, image.layer[0][0]):
            raise EOFError("it ends before the scans with its detail")
        return "The JPEG has no end marker, so it may be truncated. Some detail may be lost."
    is_decoded = [level not in _FILL_LEVELS for level in range(256)]
    return _warning("JPEG", image.point(is_decoded * len(image.getbands())))


def png_warning(decoded: Image.Image) -> str:
    """Takes what Pillow decoded before the data ended. Raises if that is too little."""
    if decoded.info.get("interlace") or getattr(decoded, "is_animated", False):
        raise EOFError("it ends in the middle of a frame")
    return _warning("PNG", decoded)


def _warning(format_name: str, picture: Image.Image) -> str:
    """The rows of `picture` that are missing have only zeros."""
    box = picture.getbbox(alpha_only=False)
    share = box[3] / picture.height if box else 0
    if share < LEAST_SHARE:
        raise EOFError(f"it ends after about {share:.0%} of the picture")
    if share == 1:
        return f"The {format_name} has no end marker, so it may be truncated in its last rows."
    return f"The {format_name} is truncated. About {1 - share:.0%} of it, at the bottom, is lost."
