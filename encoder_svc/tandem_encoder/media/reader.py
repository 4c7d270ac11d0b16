"""Reads media in two steps. `probe` is fast and chooses the frames. `read_frames` decodes them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from PIL import Image

from tandem_core.errors import InvalidMedia
from tandem_encoder.media import formats
from tandem_encoder.media.image import image_reader, pdf
from tandem_encoder.media.types import (
    Colour,
    Frame,
    FrameOptions,
    Kind,
    MediaFile,
    MediaLimits,
    MediaProbe,
)
from tandem_encoder.media.video import video_reader


def probe_item(
    file: MediaFile, kind: Kind | None, options: FrameOptions, pages: str, limits: MediaLimits
) -> list[MediaProbe]:
    """Returns a probe for each chosen page of a document, or one probe for any other file."""
    document_format = None if file.frame_sizes else _document_format(file)
    if document_format == "PDF" and kind == "video":
        raise InvalidMedia("The file is a PDF, not a video. Send it as an image or a file.")
    if document_format and kind != "video":
        open_document = pdf.open_pdf if document_format == "PDF" else image_reader.open_tiff
        with open_document(file.path, limits) as document:
            if pages or document.page_count > 1 or document_format == "PDF":
                return document.probe(pages, limits)
    probed = probe(file, kind, options, limits)
    if pages:
        unused = "pages is not used, because only a PDF or a TIFF has pages."
        probed = replace(probed, warnings=(*probed.warnings, unused))
    return [probed]


def _document_format(file: MediaFile) -> str | None:
    with suppress(OSError), file.path.open("rb") as stream:  # `probe` reports the error.
        if image_format := formats.image_format(stream):
            return "TIFF" if image_format == "TIFF" else None
        return "PDF" if pdf.is_pdf(stream) else None
    return None


def probe(
    file: MediaFile, kind: Kind | None, options: FrameOptions, limits: MediaLimits
) -> MediaProbe:
    """With no `kind`, an animation is a video, and a file of several pictures is an image."""
    if file.frame_sizes:
        if kind == "image":
            raise InvalidMedia("A list of frames is not an image. Send it as a video (video_url).")
        return image_reader.probe_sampled_frames(file, options, limits)
    try:
        with file.path.open("rb") as stream:
            formats.check_complete(stream, enough=0)  # Each reader decides how much it needs.
            image_format = formats.image_format(stream)
            if image_format and kind != "image" and formats.is_video(stream, image_format):
                image_format = None
    except OSError as error:
        raise InvalidMedia(f"The file cannot be read: {error.strerror}.") from error
    if image_format:
        return image_reader.probe_image_file(file, kind, options, limits)
    if kind == "image":
        raise video_reader.not_an_image_error(file.path)
    return video_reader.probe_video(file.path, options, limits)


def read_frames(
    file: MediaFile, probe: MediaProbe, frames: Sequence[Frame], background: Colour
) -> Iterator[Image.Image]:
    """Yields an upright RGB picture of the probed size for each frame. `frames` must ascend."""
    if probe.is_pdf:
        return pdf.read_pages(file.path, probe, frames)
    if probe.video_shape is None:
        return image_reader.read_image_frames(file, probe, frames, background)
    return video_reader.read_video_frames(file.path, probe, frames, background)
