"""What `ask` and `inspect` share: files, and the flags that say how to sample them."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tandem_core.api import media_options
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO


def options_by_kind(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keyed by the fields that a Completion and an OfferedItem both have."""
    options = media_options.from_names(given)
    by_kind = {}
    for field, kind in (("image_options", MEDIA_KIND_IMAGE), ("video_options", MEDIA_KIND_VIDEO)):
        by_kind[field] = media_options.only_for(kind, options)
        media_options.check(by_kind[field], kind)
    return by_kind


@contextmanager
def rereadable(file: Path) -> Iterator[Path]:
    """A path that can be read twice, and by another process, as a pipe or /dev/stdin cannot."""
    is_pipe = False
    with suppress(OSError):  # Whoever opens the file reports that.
        is_pipe = file.is_fifo()
    if not is_pipe:
        yield Path(os.path.realpath(file))
        return
    with file.open("rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def as_text(argument: str | Path) -> str:
    """A command line can hold bytes that are not UTF-8, which no message can carry."""
    return os.fsencode(argument).decode(errors="replace")
