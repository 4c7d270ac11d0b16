"""Measures how much is left of an image that ends early, and refuses too little."""

import io
import struct

import numpy as np
from PIL import Image, ImageChops, ImageFile
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from tandem_encoder.media.image import headers

END_OF_JPEG = b"\xff\xd9"
LEAST_SHARE = 2 / 3
# For formats that do not tell how many rows they have lost. Their headers count too, so it is more.
LEAST_SHARE_OF_BYTES = 0.85
_FILL_LEVELS = (127, 128)  # libjpeg makes missing blocks grey. Pillow inverts that in CMYK.
_FILLER = bytes(range(1, 255))  # Any bytes that hold no JPEG marker.
_RESTART_INTERVAL = b"\xff\xdd\0\x04"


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
    image = _blocks_of(ended)
    if image.info.get("progressive"):
        if not headers.has_last_luma_scans(ended, image.layer[0][0]):
            raise EOFError("it ends before the scans with its detail")
        return "The JPEG has no end marker, so it may be truncated. Some detail may be lost."
    is_decoded = [level not in _FILL_LEVELS for level in range(256)]
    share = _share_with_content(image.point(is_decoded * len(image.getbands())))
    if share < 1:
        # The picture may really be grey there. If so, more bytes do not change it.
        changed = ImageChops.difference(image, _blocks_of(ended[:-2] + _FILLER + END_OF_JPEG))
        if box := changed.getbbox(alpha_only=False):
            share = max(share, box[1] / image.height)
        elif _RESTART_INTERVAL not in ended:  # Before a restart marker, libjpeg skips extra bytes.
            share = 1
    return _warning("JPEG", share)


def png_warning(decoded: Image.Image) -> str:
    """Takes what Pillow decoded before the data ended. Raises if that is too little."""
    if decoded.info.get("interlace") or getattr(decoded, "is_animated", False):
        raise EOFError("it ends in the middle of a frame")
    return _warning("PNG", _share_with_content(decoded))


def gif_warning(decoded: Image.Image) -> str:
    """Counts the rows that are not blank, because an interlaced GIF loses them all over."""
    blank = decoded.info.get("transparency", 0)
    share = (np.asarray(decoded) != blank).any(axis=1).mean()
    _check_share(share)
    return f"The GIF is truncated. About {max(1 - share, 0.01):.0%} of it is lost."


def padding_warning(image: Image.Image, missing_bytes: int) -> str:
    if image.format == "AVIF" and getattr(image, "is_animated", False):
        raise EOFError("it ends in the middle of a frame")
    return (
        f"The file is truncated by {missing_bytes:,} bytes. The bottom of the picture may show "
        "errors, or metadata may be lost."
    )


def uncompressed_warning(image: ImageFile.ImageFile, file_length: int) -> str:
    """Takes a BMP or a TIFF whose pixels end early. Raises if too few of them are there."""
    if isinstance(image, TiffImageFile):
        parts = strips_of(image)
    else:
        _, _, offset, arguments = image.tile[0]
        assert isinstance(arguments, tuple)
        parts = [(offset, arguments[1] * image.height)]
    present = sum(min(max(file_length - offset, 0), length) for offset, length in parts)
    share = present / max(1, sum(length for _, length in parts))
    _check_share(share)
    return f"The {image.format} is truncated. About {max(1 - share, 0.01):.0%} of it is lost."


def strips_of(image: TiffImageFile) -> list[tuple[int, int]]:
    """The offset and the length of each strip or tile of the current page."""
    tags = image.tag_v2
    offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
    lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
    return list(zip(offsets, lengths, strict=False))


def whole_webp_frames(data: bytes) -> bytes:
    """Ends an animation after its last whole frame. libwebp would refuse all of it."""
    if len(data) >= 8 + int.from_bytes(data[4:8], "little"):
        return data
    ends = [end for name, _, end in headers.webp_chunks(data) if name == b"ANMF"]
    if not ends:
        raise EOFError("it ends in the middle of a frame")
    return b"RIFF" + struct.pack("<I", ends[-1] - 8) + data[8 : ends[-1]]


def animation_warning(frame_count: int) -> str:
    return f"The animation is truncated after frame {frame_count:,}. Any later frame is lost."


def _blocks_of(jpeg: bytes) -> JpegImageFile:
    image = JpegImageFile(io.BytesIO(jpeg))
    image.draft(None, (1, 1))  # One pixel for each block.
    image.load()
    return image


def _share_with_content(picture: Image.Image) -> float:
    """The rows of `picture` that are missing have only zeros."""
    box = picture.getbbox(alpha_only=False)
    return box[3] / picture.height if box else 0


def _check_share(share: float) -> None:
    if share < LEAST_SHARE:
        raise EOFError(f"it ends after about {share:.0%} of the picture")


def _warning(format_name: str, share: float) -> str:
    _check_share(share)
    if share == 1:
        return f"The {format_name} has no end marker, so it may be truncated in its last rows."
    return f"The {format_name} is truncated. About {1 - share:.0%} of it, at the bottom, is lost."
