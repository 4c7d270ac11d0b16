"""Opens a source and follows it."""

import asyncio
import os
import re
from collections import ChainMap
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import cast

from tandem.batch.errors import BatchError
from tandem.batch.files.url import as_url
from tandem.watch.sources import urls
from tandem.watch.sources.camera import Camera
from tandem.watch.sources.folder import Folder
from tandem.watch.sources.process import Reader
from tandem.watch.sources.progress import Positions
from tandem.watch.sources.recording import Recording
from tandem.watch.sources.types import Event, Plan, Source

_KINDS = "A source is an rtsp, rtsps, http or https URL, a video file, or a folder."


def source_of(text: str) -> Source:
    """Reads no media. Raises BatchError, with no secret in it, if `text` cannot be a source."""
    if url := as_url(text):
        if url.scheme not in ("rtsp", "rtsps", "http", "https"):
            raise BatchError(f"A {url.scheme}:// URL cannot be followed. {_KINDS}")
        if re.search(r"[\s,;]\w+://", url.full):
            raise BatchError("One source has several URLs. Give each as an argument of its own.")
        if not urls.has_host(url.full) or not url.full.isprintable():
            raise BatchError(f"One {url.scheme}:// URL has no valid host, or a control character.")
        return Source("url", urls.name_of(url.full), urls.for_ffmpeg(url.full))
    path = os.path.normpath(Path(text).absolute())
    if text and Path(path).is_dir():
        return Source("folder", path, path)
    if not Path(path).is_file():
        # A mistyped URL can have a password in it.
        shown = "One source" if re.search("[@=:]|^$", text) else text
        raise BatchError(f"{shown} is not a file or a folder. {_KINDS}")
    if path.lower().endswith((".m3u8", ".m3u")):
        raise BatchError(f"{text} is a playlist. Give its URL, or the folder of its segments.")
    return Source("file", path, path)


def follow(source: Source, plan: Plan, stop: asyncio.Event) -> AsyncGenerator[Event, None]:
    """Gives the source's events in order. Close it with `contextlib.aclosing`.

    A file, a folder or a finished playlist is read only as fast as its events are taken. A live
    source cannot wait, so take its events (those with a `time`) at once.

    Once `stop` is set, the partial window is given and the events end. Closing ends them at once.
    """
    positions: Positions = ChainMap({}, cast(Positions, plan.positions))
    if source.kind == "url":
        return Camera(source, plan, positions, stop).events()
    if source.kind == "folder":
        return Folder(source.location, plan, positions, stop).events()
    return _follow_file(Recording(source.location, plan, positions, stop), Reader(plan.clips, stop))


async def _follow_file(recording: Recording, reader: Reader) -> AsyncGenerator[Event, None]:
    async with reader, aclosing(recording.events(reader)) as events:
        async for event in events:
            yield event
