"""Writing one Fetch call's responses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from grpc.aio import BaseError, ServicerContext

from tandem_core import contract
from tandem_core.rpc import uploads
from tandem_core.v1 import encoder_pb2 as pb
from tandem_encoder.storage.embedding_cache import Embedding


class FetchStream:
    def __init__(
        self, context: ServicerContext[Any, pb.FetchResponse], fingerprint: str, is_suspect: bool
    ) -> None:
        self._context = context
        self._fingerprint = fingerprint
        self._is_suspect = is_suspect
        self._writing = asyncio.Lock()
        self._notices: set[asyncio.Task[None]] = set()

    async def write(self, response: pb.FetchResponse) -> None:
        async with self._writing:
            await self._context.write(response)

    async def send(self, handle: bytes, embedding: Embedding) -> None:
        header = pb.EmbeddingHeader(
            handle=handle, shape=embedding.shape, fingerprint=self._fingerprint
        )
        await self.write(pb.FetchResponse(header=header))
        for chunk in uploads.in_chunks(embedding.data):
            await self.write(pb.FetchResponse(data=chunk))

    async def next_with_heartbeats(self, embeddings: AsyncIterator[Embedding]) -> Embedding:
        upcoming = asyncio.ensure_future(anext(embeddings))
        try:
            while not (await asyncio.wait([upcoming], timeout=contract.HEARTBEAT_S))[0]:
                await self.write(pb.FetchResponse(heartbeat=pb.Heartbeat()))
            return upcoming.result()
        finally:
            upcoming.cancel()
            await asyncio.gather(upcoming, return_exceptions=True)

    @asynccontextmanager
    async def in_tower(self) -> AsyncIterator[None]:
        """Should the encoder die in here, the decoder then knows whose doing that was."""
        await self._announce(is_in_tower=True)
        if self._is_suspect:
            await asyncio.sleep(contract.NOTICE_S)
        yield
        await self._announce(is_in_tower=False)

    def close(self) -> None:
        for notice in self._notices:
            notice.cancel()

    async def _announce(self, *, is_in_tower: bool) -> None:
        """The tower is held meanwhile, so a decoder that has stopped reading is not waited for."""
        response = pb.FetchResponse(heartbeat=pb.Heartbeat(is_in_tower=is_in_tower))
        self._notices.add(notice := asyncio.create_task(self._write_quietly(response)))
        notice.add_done_callback(self._notices.discard)
        await asyncio.wait([notice], timeout=contract.NOTICE_S)

    async def _write_quietly(self, response: pb.FetchResponse) -> None:
        with suppress(BaseError):  # The call has ended, as its own next write will find.
            await self.write(response)
