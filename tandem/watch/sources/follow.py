"""Opens a source and follows it."""

import asyncio
from collections.abc import AsyncGenerator

from tandem.watch.sources.types import Event, Plan, Source


def source_of(text: str) -> Source:
    """Reads no media. Raises BatchError, with no secret in it, if `text` cannot be a source."""
    raise NotImplementedError


def follow(source: Source, plan: Plan, stop: asyncio.Event) -> AsyncGenerator[Event, None]:
    """Gives the source's events in order. Close it with `contextlib.aclosing`.

    A file, a folder or a finished playlist is read only as fast as its events are taken. A live
    source cannot wait, so take its events (those with a `time`) at once.

    Once `stop` is set, the partial window is given and the events end. Closing ends them at once.
    """
    raise NotImplementedError
