"""Several answers to one prompt, as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import TypeVar

MAX_CHOICES = 128

T = TypeVar("T")


async def interleaved(streams: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Items as they come. No other stream is started until the first has given one."""
    waiting: dict[asyncio.Future[T | None], AsyncGenerator[T, None]] = {}
    try:
        if not streams:
            return
        async for item in streams[0]:
            yield item
            if len(streams) > 1:
                waiting = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
                break
        while waiting:
            for done in (await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED))[0]:
                stream = waiting.pop(done)
                if (following := done.result()) is not None:
                    yield following
                    waiting[asyncio.ensure_future(anext(stream, None))] = stream
    finally:
        for pending in waiting:
            pending.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
