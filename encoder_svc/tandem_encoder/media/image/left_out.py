"""Says what else a file holds, when only one of its pictures is read."""

import re
from collections.abc import Iterator
from contextlib import suppress

from PIL.MpoImagePlugin import MpoImageFile

from tandem_encoder.media.image import headers
from tandem_encoder.media.image.opener import OpenImage
from tandem_encoder.media.image.truncation import END_OF_JPEG

_EMBEDDED_VIDEO = re.compile(rb"ftyp(mp4[12]|isom|qt  )")
_MP_ENTRIES = 0xB002


def warnings_of(image: OpenImage) -> Iterator[str]:
    """Call it last, because it may move the image to another frame."""
    data = image.data
    has_more = image.format in ("JPEG", "HEIF", "AVIF") and not data.endswith(END_OF_JPEG)
    has_video = has_more and _EMBEDDED_VIDEO.search(data, 8)
    yield from image.pages.warnings
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and _is_animated(image):
        yield "Only the first frame of the animation is read. Send it as a video for the others."
    elif image.format == "HEIF" and not has_video and headers.has_track(data):
        yield "Only one picture of the sequence is read. Send it as a video for the others."
    elif (count := len(image.pages.directories)) > 1:
        yield f"Only the first of {count:,} pages is read. Send it as an image for the others."
    elif (count := _count_pictures(image)) > 1:
        yield f"The file holds {count:,} pictures, and only its main one is read."
    if has_video:
        yield "The file is a motion photo. Its still is read, and its video is not."


def _is_animated(image: OpenImage) -> bool:
    try:
        return bool(getattr(image.pillow, "is_animated", False))
    except Exception:  # A second frame begins, and is damaged.
        return True


def _count_pictures(image: OpenImage) -> int:
    if isinstance(image.pillow, MpoImageFile):
        return _count_views(image.pillow)
    if image.format == "JPEG":
        # Joined JPEGs. With an MPF index, what follows is an Ultra HDR gain map.
        first_scan = next(headers.jpeg_scans(image.data), 0)
        is_joined = "mp" not in image.pillow.info
        return 1 + is_joined * image.data.count(END_OF_JPEG + b"\xff\xd8\xff", first_scan)
    if image.format == "PNG":
        return 1 + image.data.count(b"IEND\xaeB`\x82\x89PNG")
    return getattr(image.pillow, "n_frames", 1) if image.format == "HEIF" else 1


def _count_views(image: MpoImageFile) -> int:
    """Cameras also list previews here, and phones list grey maps of depth or gain."""
    count, mode = 1, image.mode
    for index, entry in enumerate(image.mpinfo[_MP_ENTRIES][1:], 1):  # type: ignore[index]
        with suppress(Exception):  # An editor may have dropped the picture, and kept its entry.
            image.seek(index)
            count += image.mode == mode and "Thumbnail" not in entry["Attribute"]["MPType"]
    return count
