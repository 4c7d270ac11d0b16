"""Opens an image with Pillow, checks it, and decodes its current frame."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from operator import add
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile
from pillow_heif.as_plugin import register_heif_opener

from tandem_core.errors import InvalidMedia, MediaTooLarge, TandemError
from tandem_encoder.media import formats
from tandem_encoder.media.pixels import Transpose, to_rgb, transposed, transposed_size
from tandem_encoder.media.types import Colour, MediaLimits, Size

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns about large pictures and odd metadata. This module makes its own checks for both.
warnings.filterwarnings("ignore", module=r"PIL\.")

_TRANSPOSE_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}


class OpenImage:
    def __init__(self, data: bytes, format_name: str, limits: MediaLimits) -> None:
        self.data = data
        self.format = format_name
        self.pillow = Image.open(io.BytesIO(_with_clear_canvas(data)), formats=[format_name])
        limits.check_size(self.pillow.size)
        _scale_transparent_colour(self.pillow)
        self._transpose = self._exif_transpose()
        self.size: Size = transposed_size(self.pillow.size, self._transpose)

    def picture(self, background: Colour) -> Image.Image:
        self.pillow.load()
        return transposed(to_rgb(self.pillow, background), self._transpose)

    def check_complete(self) -> None:
        """Makes a truncated file fail early. Decodes it only if it looks truncated."""
        if not self._looks_complete():
            self.pillow.load()

    def _looks_complete(self) -> bool:
        if isinstance(self.pillow, TiffImageFile):
            tags = self.pillow.tag_v2
            offsets = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
            lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
            return all(end <= len(self.data) for end in map(add, offsets, lengths))
        if self.format == "BMP":
            return int.from_bytes(self.data[2:6], "little") == len(self.data)
        return self.data.endswith(_LAST_BYTES.get(self.format, b""))

    def _exif_transpose(self) -> Transpose:
        if self.format in ("TIFF", "HEIF"):  # Their decoders apply the orientation themselves.
            return None
        # A PNG's own getexif() decodes every pixel, in case the metadata comes after them.
        getexif = type(self.pillow).getexif if self._may_have_late_exif() else Image.Image.getexif
        try:
            return _TRANSPOSE_FOR_ORIENTATION.get(getexif(self.pillow).get(Tag.Orientation, 1))
        except Exception:  # Like image viewers, accept a picture with broken metadata.
            return None

    def _may_have_late_exif(self) -> bool:
        markers = (b"eXIf", b"Raw profile type exif")
        return self.format == "PNG" and any(marker in self.data for marker in markers)


@contextmanager
def open_image(stream: BinaryIO, limits: MediaLimits) -> Iterator[OpenImage]:
    """Converts any error that Pillow raises inside the block to one that the user can act on."""
    formats.check_complete(stream)
    format_name = formats.image_format(stream)
    if format_name is None:
        raise InvalidMedia(f"The data is not a supported image ({formats.SUPPORTED_IMAGES}).")
    # Keep Pillow's own limit as well, because a GIF can enlarge its canvas during a seek.
    Image.MAX_IMAGE_PIXELS = max(limits.max_pixels, MediaLimits().max_pixels)
    stream.seek(0)
    try:
        yield OpenImage(stream.read(), format_name, limits)
    except (TandemError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise MediaTooLarge(
            f"The picture has over twice the limit of {limits.max_pixels:,} pixels. "
            "Send a smaller one, or raise --max-media-pixels."
        ) from error
    except Exception as error:  # Each of Pillow's decoders has its own exception types.
        cause = str(error).strip().rstrip(".")
        if isinstance(error, UnidentifiedImageError):
            cause = "its header is broken, or of a rare variant"
        raise InvalidMedia(f"The {format_name} image is truncated or damaged: {cause}.") from error


def _with_clear_canvas(data: bytes) -> bytes:
    """Sets an animated WebP's alpha flag. Without it, Pillow makes the empty canvas black."""
    animated, alpha = 0x02, 0x10
    if data[8:16] == b"WEBPVP8X" and data[20] & (animated | alpha) == animated:
        return data[:20] + bytes([data[20] | alpha]) + data[21:]
    return data


def _scale_transparent_colour(image: ImageFile.ImageFile) -> None:
    """Pillow scales a PNG's samples to 8 bits, but not the value that marks them transparent."""
    if image.format != "PNG" or "transparency" not in image.info or not image.tile:
        return
    colour = image.info["transparency"]
    match image.tile[0].args:
        case "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in colour)
        case "L;2" if colour < 4:
            image.info["transparency"] = colour * 85
        case "L;4" if colour < 16:
            image.info["transparency"] = colour * 17
