"""The encoder's part of crash isolation: it tells the decoder whose request is in the tower.

The tower runs one request at a time. If the encoder dies, the request that was in the tower is the
likely cause, and it is retried as a suspect. notices.proto describes the handshake for a suspect.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_core.rpc.notices import Notices
from tandem_core.v1.encoder_pb2 import Heartbeat
from tandem_encoder.service.fetch_stream import FetchStream

# The tower is idle during this wait, so a decoder that has stopped reading must not prolong it.
_WRITE_TIMEOUT_S = 0.03


class TowerAnnouncer:
    def __init__(self, stream: FetchStream, notices: Notices, is_suspect: bool) -> None:
        self._stream = stream
        self._notices = notices
        self._needs_acknowledgement = is_suspect

    @asynccontextmanager
    async def in_tower(self) -> AsyncIterator[None]:
        """Wraps each tower call of one Fetch."""
        if self._needs_acknowledgement:
            # A decoder of an older release never acknowledges, so the tower waits for it only once.
            self._needs_acknowledgement = await self._notices.deliver(self._queue_notice)
        else:
            await self._announce(is_in_tower=True)
        yield
        await self._announce(is_in_tower=False)

    def _queue_notice(self, notice_id: str) -> None:
        self._stream.queue_heartbeat(Heartbeat(is_in_tower=True, notice_id=notice_id))

    async def _announce(self, *, is_in_tower: bool) -> None:
        written = self._stream.queue_heartbeat(Heartbeat(is_in_tower=is_in_tower))
        await asyncio.wait([written], timeout=_WRITE_TIMEOUT_S)
