"""Merges the streams of a request's n choices."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from tandem_core.v1.gateway_pb2 import ChatResponse

_Stream = AsyncGenerator[ChatResponse, None]


async def interleave(streams: Sequence[_Stream]) -> _Stream:
    """Yields deltas in the order in which they arrive.

    The other streams start after the first has a delta. The prompt is then in the prefix cache.
    """
    reads: dict[asyncio.Future[ChatResponse | None], _Stream] = {}
    try:
        if not streams:
            return
        async for first in streams[0]:  # A single stream stays in this loop, and needs no tasks.
            yield first
            if len(streams) > 1:
                reads = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
                break
        while reads:
            done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
            for read in done:
                stream = reads.pop(read)
                if (delta := read.result()) is not None:
                    yield delta
                    reads[asyncio.ensure_future(anext(stream, None))] = stream
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
