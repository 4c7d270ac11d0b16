"""Makes a small JPEG of an image, of a PDF's first page, or of one moment of a video."""

import io
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from tandem.batch.still.frames import Unreadable, frames_from, open_video
from tandem_core.runtime.video import TRANSPOSE_FOR_MATRIX, display_matrix

_QUALITY = 60

pillow_heif.register_heif_opener()


def make_thumbnail(path: Path, at_s: float, side: int) -> bytes:
    picture = _image(path, at_s, side) or _video_frame(path, at_s, side)
    picture.thumbnail((side, side))
    on_white = Image.new("RGB", picture.size, "white")
    picture = picture.convert("RGBA")
    on_white.paste(picture, mask=picture)
    jpeg = io.BytesIO()
    on_white.save(jpeg, "JPEG", quality=_QUALITY, optimize=True)
    return jpeg.getvalue()


def _image(path: Path, at_s: float, side: int) -> Image.Image | None:
    with path.open("rb") as file:
        if file.read(5) == b"%PDF-":
            return _first_page(path, side)
        try:
            formats = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000")
            image = Image.open(file, formats=(*formats, "PPM", "ICO"))
        except UnidentifiedImageError:
            return None
        if at_s > 0 and image.format in ("GIF", "PNG", "WEBP", "AVIF"):
            _seek(image, at_s)
        image.draft(None, (2 * side, 2 * side))
        upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits.
        values = np.asarray(upright, np.float32)
        return Image.fromarray((values * (255 / (values.max() or 1))).clip(0).astype(np.uint8))
    return upright.convert("RGBA") if upright.mode in ("1", "P") else upright


def _seek(animation: Image.Image, at_s: float) -> None:
    for index in range(getattr(animation, "n_frames", 1)):
        animation.seek(index)
        animation.load()
        at_s -= (animation.info.get("duration") or 100) / 1000
        if at_s < 0:
            return


def _first_page(path: Path, side: int) -> Image.Image:
    import pypdfium2

    with pypdfium2.PdfDocument(path) as document:
        page = document[0]
        picture: Image.Image = page.render(scale=2 * side / max(page.get_size())).to_pil().copy()
    return picture


def _video_frame(path: Path, at_s: float, side: int) -> Image.Image:
    with open_video(path) as stream:
        shown = None
        for time_s, frame in frames_from(path, stream, at_s):
            if shown is None or time_s <= at_s:
                shown = frame
            if time_s >= at_s:
                break
        if shown is None:
            raise Unreadable(f"The video has no frame at {at_s:g} s.")
        width, height = shown.width * float(stream.sample_aspect_ratio or 1), shown.height
        scale = min(1, side / max(width, height))
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
        small = shown.reformat(width, height, "rgb24", interpolation="AREA", threads=1)
        picture = Image.fromarray(small.to_ndarray())
        transpose = TRANSPOSE_FOR_MATRIX.get(display_matrix(shown))
    return picture if transpose is None else picture.transpose(transpose)
