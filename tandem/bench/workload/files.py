"""Reads the user's files, and tells images from videos."""

import mimetypes
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tandem.batch.errors import printable
from tandem.batch.inputs.columns import is_media_name
from tandem_core.errors import StartupError

Kind = Literal["text", "image", "video"]
KINDS: tuple[Kind, ...] = ("text", "image", "video")
_ANIMATIONS = ("GIF", "PNG", "WEBP")


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """An image or a video in a request."""

    kind: Kind
    name: str
    mime_type: str
    content: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    kind: Kind
    mime_type: str

    @classmethod
    def at(cls, path: Path) -> "File":
        """Decides between `image_url` and `video_url`. The server checks that the file is valid."""
        import pillow_heif
        from PIL import Image

        if not path.is_file():
            raise StartupError(f"{printable(str(path))} is a pipe or a device. Save it to a file.")
        pillow_heif.register_heif_opener()
        try:
            with Image.open(path) as image:
                is_animated = image.format in _ANIMATIONS and getattr(image, "is_animated", False)
                mime_type = "image/jpeg" if image.format == "MPO" else image.get_format_mimetype()
                if not (mime_type or "").startswith("video/"):  # Pillow also opens MPEG videos.
                    return cls(path, "video" if is_animated else "image", mime_type or "image/*")
        except (OSError, ValueError, Image.DecompressionBombError):
            pass
        mime_type = mimetypes.guess_type(path.name)[0] or ""
        if mime_type.startswith("image/") or mime_type == "application/pdf":
            return cls(path, "image", mime_type)
        if mime_type.startswith("video/"):
            return cls(path, "video", mime_type)
        if is_media_name(path.name):
            return cls(path, "video", "video/mp4")
        raise StartupError(
            f"{printable(str(path))} is not an image, nor named like a video or a PDF."
        )

    def read(self) -> Item:
        name = printable(str(self.path))
        try:
            return Item(self.kind, name, self.mime_type, self.path.read_bytes())
        except OSError as error:
            raise StartupError(f"Cannot read {name}: {error.strerror}.") from None
