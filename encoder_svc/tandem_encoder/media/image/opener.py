"""Opens an image with Pillow, checks it, and decodes its current frame."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from PIL import AvifImagePlugin, Image, ImageFile, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile
from pillow_heif.as_plugin import register_heif_opener

from tandem_core.errors import InvalidMedia, MediaTooLarge, TandemError
from tandem_core.runtime import cgroups
from tandem_encoder.media import formats
from tandem_encoder.media.image import headers, jpeg_damage, tiff, truncation
from tandem_encoder.media.image.display import display_of
from tandem_encoder.media.pixels import Transpose, in_one_block, to_rgb, transposed, transposed_size
from tandem_encoder.media.types import Colour, Frame, MediaLimits, MediaProbe

# Pillow's own limit is 1 MB for a chunk. Printers' profiles and editors' histories are larger.
_MAX_METADATA_MB = 128
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA_MB * 10**6
AvifImagePlugin.DEFAULT_MAX_THREADS = cgroups.usable_cores()  # Pillow ignores a CPU quota.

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
_PADDED_FORMATS = ("WEBP", "HEIF", "AVIF")
_LAST_BYTES = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}


class OpenImage:
    def __init__(self, stream: BinaryIO, format_name: str, limits: MediaLimits) -> None:
        self.format = format_name
        self._limits = limits
        self._length = stream.seek(0, io.SEEK_END)
        self.damage: list[str] = []  # Warnings for the probe.
        stream.seek(0)
        # A TIFF stays on disk, because one page may be a small part of it.
        self.data = b"" if format_name == "TIFF" else stream.read()
        self._lacks_end_marker = format_name == "JPEG" and truncation.lacks_end_marker(self.data)
        self.data = self._repaired(self.data)
        source = io.BytesIO(self.data) if self.data else stream
        self.pillow = Image.open(source, formats=[format_name])
        # A HEIC opens on its main picture, which may not be its first. An APNG's default image is
        # not part of its animation.
        self._first = self.pillow.tell() + bool(self.pillow.info.get("default_image"))
        _scale_transparent_colour(self.pillow)
        self.pages = tiff.find_pages(stream) if format_name == "TIFF" else tiff.Pages()
        if self.pages.directories[0]:
            self.pillow.seek(self.pages.directories[0])
        self._read_header()

    def seek(self, key: int) -> None:
        """Moves to a frame of an animation, or to a page of a TIFF. Both count from 0."""
        if self.format == "TIFF":
            self.pillow.seek(self.pages.directories[key])
            self._read_header()
        else:
            self.pillow.seek(self._first + key)
            self._limits.check_size(self.pillow.size)

    def probe(self, key: int = 0) -> MediaProbe:
        """Makes a truncated file fail early. Decodes it only if it looks truncated."""
        if key:
            self.seek(key)
        if self._lacks_end_marker:
            self.damage.append(truncation.jpeg_warning(self.data))
        elif self.format == "JPEG":
            self.damage += jpeg_damage.warnings_of(self.data)
        elif self.format in _PADDED_FORMATS and len(self.data) > self._length:
            self.damage.append(
                truncation.padding_warning(self.pillow, len(self.data) - self._length)
            )
            self._load()
        if not (self._lacks_end_marker or self._looks_complete()):
            self._load()
        display = self._display
        conversions = [display.colours.name] if display.colours else []
        if display.square_size != self._stored_size:
            conversions.append("square pixels")
        if self.pages.directories[0]:
            conversions.append("skip thumbnail")
        return MediaProbe(
            "image",
            *transposed_size(display.square_size, self._transpose),
            None,
            (Frame(key, 0.0),),
            self._limits,
            warnings=(*self.damage, *display.warnings),
            conversions=tuple(conversions),
        )

    def picture(self, background: Colour, *, is_last: bool) -> Image.Image:
        """The last picture that is read may take over the memory of Pillow's own image."""
        self._load()
        display = self._display
        to_srgb = display.colours.apply if display.colours else None
        # An earlier frame of an animation may have been decoded into scattered blocks.
        overwrite = is_last and (self.format == "TIFF" or self.pillow.tell() == 0)
        picture = to_rgb(self.pillow, background, to_srgb, overwrite=overwrite)
        if display.square_size != self._stored_size:
            picture = picture.resize(display.square_size)
        picture = transposed(picture, self._transpose)
        return picture.copy() if picture is self.pillow and not is_last else picture

    def _read_header(self) -> None:
        self._stored_size = self.pillow.size
        self._limits.check_size(self._stored_size)
        self._display = display_of(self.pillow, self.data)
        self._limits.check_size(self._display.square_size)
        self._transpose = self._exif_transpose()

    def _repaired(self, data: bytes) -> bytes:
        if self._lacks_end_marker:
            return truncation.with_end_marker(data)
        if headers.is_animated_webp(data):
            if (whole := truncation.whole_webp_frames(data)) is not data:
                count = sum(name == b"ANMF" for name, _, _ in headers.webp_chunks(whole))
                self.damage.append(truncation.animation_warning(count))
            return _with_clear_canvas(whole)
        if self.format != "PNG":
            return formats.padded(data) if self.format in _PADDED_FORMATS else data
        if (intact := headers.without_damaged_chunks(data)) is not data:
            self.damage.append("Some of the PNG's metadata is damaged, and is ignored.")
        return intact

    def _load(self) -> None:
        try:
            with in_one_block(self.pillow):
                self.pillow.load()
        except OSError:
            if self.format == "PNG" and _LAST_BYTES["PNG"] not in self.data:
                self.pillow.tile = []  # Pillow then keeps the rows that it has decoded.
                self.damage.append(truncation.png_warning(self.pillow))
            elif self.format == "GIF" and not self.pillow.tell() and not self._looks_complete():
                self.pillow.tile = []
                self.damage.append(truncation.gif_warning(self.pillow))
            elif self._is_one_uncompressed_picture():
                self.damage.append(truncation.uncompressed_warning(self.pillow, self._length))
                ImageFile.LOAD_TRUNCATED_IMAGES = True
                self.pillow.load()
            else:
                raise
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = False

    def _is_one_uncompressed_picture(self) -> bool:
        is_raw = {tile.codec_name for tile in self.pillow.tile} == {"raw"}
        return is_raw and self.format in ("BMP", "TIFF") and len(self.pages.directories) == 1

    def _looks_complete(self) -> bool:
        if isinstance(self.pillow, TiffImageFile):
            return all(sum(strip) <= self._length for strip in truncation.strips_of(self.pillow))
        if self.format == "BMP":
            return int.from_bytes(self.data[2:6], "little") == len(self.data)
        return self.data.endswith(_LAST_BYTES.get(self.format, b""))

    def _exif_transpose(self) -> Transpose:
        if self.format in ("TIFF", "HEIF"):  # Their decoders apply the orientation themselves.
            return None
        # A PNG's own getexif() decodes every pixel, in case the metadata comes after them.
        if self._may_have_late_exif():
            self._load()
        try:
            exif = Image.Image.getexif(self.pillow)
            return _TRANSPOSE_FOR_ORIENTATION.get(exif.get(Tag.Orientation, 1))
        except Exception:  # Like image viewers, accept a picture with broken metadata.
            return None

    def _may_have_late_exif(self) -> bool:
        markers = (b"eXIf", b"Raw profile type exif")
        return self.format == "PNG" and any(marker in self.data for marker in markers)


@contextmanager
def open_image(stream: BinaryIO, limits: MediaLimits) -> Iterator[OpenImage]:
    """Converts any error that Pillow raises inside the block to one that the user can act on."""
    stream.seek(0)
    is_animation = headers.is_animated_webp(stream.read(32))
    formats.check_complete(stream, 0.5 if is_animation else truncation.LEAST_SHARE_OF_BYTES)
    format_name = formats.image_format(stream)
    if format_name is None:
        raise InvalidMedia(f"The data is not a supported image ({formats.SUPPORTED_IMAGES}).")
    # Keep Pillow's own limit as well, because a GIF can enlarge its canvas during a seek.
    Image.MAX_IMAGE_PIXELS = max(limits.max_pixels, MediaLimits().max_pixels)
    try:
        yield OpenImage(stream, format_name, limits)
    except (TandemError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise MediaTooLarge(
            f"The picture has over twice the limit of {limits.max_pixels:,} pixels. "
            "Send a smaller one, or raise --max-media-pixels."
        ) from error
    except Exception as error:  # Each of Pillow's decoders has its own exception types.
        cause = str(error).strip().rstrip(".")
        if "MAX_TEXT" in cause:
            raise MediaTooLarge(
                f"The PNG's metadata is over the limit of {_MAX_METADATA_MB} MB. Save it without."
            ) from error
        if isinstance(error, UnidentifiedImageError):
            cause = "its header is broken, or of a rare variant"
        raise InvalidMedia(f"The {format_name} image is truncated or damaged: {cause}.") from error


def _with_clear_canvas(data: bytes) -> bytes:
    """Sets an animated WebP's alpha flag. Without it, Pillow makes the empty canvas black."""
    alpha = 0x10
    return data if data[20] & alpha else data[:20] + bytes([data[20] | alpha]) + data[21:]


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
