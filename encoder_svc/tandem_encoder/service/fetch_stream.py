"""Writes the responses of one Fetch call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from grpc.aio import BaseError, ServicerContext

from tandem_core import contract
from tandem_core.v1 import encoder_pb2 as pb
from tandem_encoder.storage.embedding_cache import Embedding


class FetchStream:
    def __init__(self, context: ServicerContext[Any, bytes], fingerprint: str) -> None:
        self._context = context
        self._fingerprint = fingerprint
        self._write_lock = asyncio.Lock()  # gRPC allows one write at a time.
        self._queued_writes: set[asyncio.Task[None]] = set()

    async def write(self, response: pb.FetchResponse) -> None:
        await self._write_serialized(response.SerializeToString())

    async def _write_serialized(self, message: bytes) -> None:
        async with self._write_lock:
            await self._context.write(message)

    async def send_embedding(self, handle: bytes, embedding: Embedding) -> None:
        header = pb.EmbeddingHeader(
            handle=handle, shape=embedding.shape, fingerprint=self._fingerprint
        )
        await self.write(pb.FetchResponse(header=header))
        for message in embedding.messages:
            await self._write_serialized(message)

    async def next_with_heartbeats(self, embeddings: AsyncIterator[Embedding]) -> Embedding:
        """Waits for the next embedding. Heartbeats show the decoder that the encoder is alive."""
        upcoming = asyncio.ensure_future(anext(embeddings))
        try:
            while True:
                await asyncio.wait([upcoming], timeout=contract.HEARTBEAT_S)
                if upcoming.done():
                    return upcoming.result()
                await self.write(pb.FetchResponse(heartbeat=pb.Heartbeat()))
        finally:
            upcoming.cancel()
            await asyncio.gather(upcoming, return_exceptions=True)

    def queue_heartbeat(self, heartbeat: pb.Heartbeat) -> asyncio.Task[None]:
        """Writes a heartbeat in the background, after any writes that have already begun."""

        async def write() -> None:
            with suppress(BaseError):  # The call has ended. Its next write will raise the error.
                await self.write(pb.FetchResponse(heartbeat=heartbeat))

        task = asyncio.create_task(write())
        self._queued_writes.add(task)
        task.add_done_callback(self._queued_writes.discard)
        return task

    def close(self) -> None:
        for task in self._queued_writes:
            task.cancel()
