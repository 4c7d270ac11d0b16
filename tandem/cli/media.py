"""Helpers for commands that take media files and media options."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tandem_core.api import media_options, pages
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO


def options_by_kind(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the media flags. Returns them as fields for a Completion or an OfferedItem."""
    options = media_options.from_names(given)
    by_kind = {}
    for field, kind in (("image_options", MEDIA_KIND_IMAGE), ("video_options", MEDIA_KIND_VIDEO)):
        by_kind[field] = media_options.only_for(kind, options)
        media_options.check(by_kind[field], kind)
    return by_kind


@contextmanager
def rereadable(file: Path) -> Iterator[Path]:
    """Yields a path that any process can read twice. A pipe is copied to a temporary file."""
    is_pipe = False
    with suppress(OSError):  # The code that opens the file reports the error.
        is_pipe = file.is_fifo()
    if not is_pipe:
        yield Path(os.path.realpath(file))
        return
    with file.open("rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def describe_pages(numbers: Sequence[int], page_count: int | None) -> str:
    return f"page{'s' if len(numbers) > 1 else ''} {pages.as_text(numbers)} of {page_count}"


def as_text(argument: str | Path) -> str:
    """Replaces bytes that are not UTF-8. A protobuf string cannot hold them."""
    return os.fsencode(argument).decode(errors="replace")
