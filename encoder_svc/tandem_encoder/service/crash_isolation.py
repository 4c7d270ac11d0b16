"""The encoder's part of crash isolation: it tells the decoder whose request is in the tower.

If the encoder dies, one of the requests that were in the tower is the likely cause. Each is retried
as a suspect, and a suspect runs alone. notices.proto describes the handshake for a suspect.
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
        self._jobs_in_tower = 0  # On a GPU, several jobs of one Fetch can run together.

    @asynccontextmanager
    async def in_tower(self) -> AsyncIterator[None]:
        """Wraps each tower call of one Fetch."""
        self._jobs_in_tower += 1
        await self._announce(is_in_tower=True)
        yield
        self._jobs_in_tower -= 1
        if not self._jobs_in_tower:
            await self._announce(is_in_tower=False)

    async def _announce(self, *, is_in_tower: bool) -> None:
        def queue(notice_id: str = "") -> asyncio.Task[None]:
            heartbeat = Heartbeat(is_in_tower=is_in_tower, notice_id=notice_id)
            return self._stream.queue_heartbeat(heartbeat)

        if self._needs_acknowledgement:
            # The end is acknowledged too, or the next suspect's crash could be blamed on this one.
            # A decoder of an older release never acknowledges, so the tower waits for it only once.
            self._needs_acknowledgement = await self._notices.deliver(queue)
        else:
            await asyncio.wait([queue()], timeout=_WRITE_TIMEOUT_S)
