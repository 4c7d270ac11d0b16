"""Renders the pages of a PDF with PDFium, as a viewer shows them."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_encoder.media.image.document import Document, LostPage
from tandem_encoder.media.image.truncation import LEAST_SHARE
from tandem_encoder.media.types import Frame, MediaLimits, MediaProbe

# Small print of 6 points is then 12 pixels high, and an A4 page is 1240x1754.
_DPI = 150
# Posters are drawn smaller, as are scans whose writer took each pixel for a point.
_MAX_PIXELS = 4096 * 4096
_MAX_SIDE = 1 << 14
_MARGIN_BYTES = 1024  # Viewers accept this much before the header, and after the end marker.
_HEADER = re.compile(rb"[^\0-\x08\x0e-\x1f]*?%PDF-")
_LINEARIZED_LENGTH = re.compile(rb"/Linearized[^>]*?/L\s+([0-9]{1,19})")


def is_pdf(stream: BinaryIO) -> bool:
    stream.seek(0)
    return _HEADER.match(stream.read(_MARGIN_BYTES)) is not None


@contextmanager
def open_pdf(path: Path, limits: MediaLimits) -> Iterator[Document]:
    import pypdfium2

    with _opened(path) as pdf:

        def probe_page(number: int) -> MediaProbe:
            try:
                across, down = pdf.get_page_size(number - 1)  # After its crop box and rotation.
            except pypdfium2.PdfiumError as error:
                raise LostPage from error
            width, height = _pixels_for(across, down, limits)
            frames = (Frame(number - 1, 0.0),)
            # The size depends on a flag, so it must enter the handles.
            conversions = (f"pdf at {width}x{height}",)
            return MediaProbe(
                "image", width, height, None, frames, limits, conversions=conversions, is_pdf=True
            )

        yield Document("PDF", len(pdf), probe_page, tuple(_warnings(pdf, path)))


def read_pages(path: Path, probe: MediaProbe, frames: Sequence[Frame]) -> Iterator[Image.Image]:
    import pypdfium2
    from pypdfium2 import raw

    with _opened(path) as pdf:
        for frame in frames:
            try:
                page = pdf[frame.key]
            except pypdfium2.PdfiumError as error:
                raise InvalidMedia(f"Page {frame.key + 1} of the PDF is damaged.") from error
            # PdfPage.render takes a scale, which cannot give each side an exact size.
            size = probe.width, probe.height
            bitmap = pypdfium2.PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
            with closing(page), closing(bitmap):
                bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
                placement = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT
                raw.FPDF_RenderPageBitmap(*placement)
                if pdf.formenv:
                    raw.FPDF_FFLDraw(pdf.formenv, *placement)
                picture = Image.frombytes("RGB", size, bitmap.buffer, "raw", "BGRX", bitmap.stride)
            yield picture


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pypdfium2
    from pypdfium2 import raw

    # pypdfium2 would report a document with no pages with the error of an earlier file.
    handle = raw.FPDF_LoadDocument(bytes(path) + b"\0", None)
    if not handle:
        if raw.FPDF_GetLastError() in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InvalidMedia("The PDF is encrypted. Save a copy that opens without a password.")
        raise InvalidMedia("The PDF is truncated or damaged: its index is missing or unusable.")
    with closing(pypdfium2.PdfDocument(handle)) as pdf:
        if pdf.get_formtype() != raw.FORMTYPE_XFA_FULL:
            # This configuration has no JavaScript platform, so no build of PDFium runs a script.
            pdf.init_forms(raw.FPDF_FORMFILLINFO(version=2, xfa_disabled=True))
        if len(pdf) < 1:
            raise InvalidMedia("The PDF has no pages.")
        yield pdf


def _pixels_for(width: float, height: float, limits: MediaLimits) -> tuple[int, int]:
    if not (0 < width < math.inf and 0 < height < math.inf):
        raise LostPage
    max_pixels = min(_MAX_PIXELS, limits.max_pixels)
    max_side = min(_MAX_SIDE, limits.max_side, max_pixels)
    scale = min(_DPI / 72, max_side / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if math.prod(size) <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / math.prod(size))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _has_end_marker(path: Path) -> bool:
    """Raises if most of the file is gone. A linearized PDF opens even then, with blank pages."""
    length = path.stat().st_size
    with path.open("rb") as stream:
        declared = _LINEARIZED_LENGTH.search(stream.read(_MARGIN_BYTES))
        stream.seek(max(0, length - _MARGIN_BYTES))
        has_end = b"%%EOF" in stream.read()
    if not has_end and declared and length < LEAST_SHARE * int(declared[1]):
        raise InvalidMedia(
            f"The PDF is truncated: it has {length:,} of {int(declared[1]):,} bytes."
        )
    return has_end


def _warnings(pdf: Any, path: Path) -> Iterator[str]:
    from pypdfium2 import raw

    if not _has_end_marker(path):
        yield "The PDF has no end marker, so it may be truncated. Parts of pages may be missing."
    elif not raw.FPDF_DocumentHasValidCrossReferenceTable(pdf):
        yield "The PDF's index is damaged, and was rebuilt. Parts of pages may be missing."
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        yield "The PDF is an XFA form, which is not drawn. Print it to a new PDF, and send that."
    if count := pdf.count_attachments():
        yield f"Files attached to the PDF are not read. It has {count:,}."
