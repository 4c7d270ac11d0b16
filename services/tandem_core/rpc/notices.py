"""Both sides of the handshake of crash isolation. notices.proto describes it."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

import grpc

from tandem_core.v1 import notices_pb2 as pb
from tandem_core.v1.notices_pb2_grpc import NoticesServicer, NoticesStub

# Short, because other requests pause meanwhile. A frozen or older caller never acknowledges.
_ACKNOWLEDGE_TIMEOUT_S = 1.0


class Notices(NoticesServicer):
    """The servicer of tandem.v1.Notices."""

    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Event] = {}

    async def deliver(self, send: Callable[[str], object]) -> bool:
        """Calls `send` to queue a notice with a new id. Returns whether it was acknowledged."""
        notice_id = secrets.token_hex(16)
        self._waiting[notice_id] = acknowledged = asyncio.Event()
        try:
            send(notice_id)
            with suppress(TimeoutError):
                await asyncio.wait_for(acknowledged.wait(), _ACKNOWLEDGE_TIMEOUT_S)
        finally:
            del self._waiting[notice_id]
        return acknowledged.is_set()

    async def Acknowledge(
        self, request: pb.AcknowledgeRequest, context: object
    ) -> pb.AcknowledgeResponse:
        if acknowledged := self._waiting.get(request.notice_id):
            acknowledged.set()
        return pb.AcknowledgeResponse()


async def acknowledge(channel: grpc.aio.Channel, notice_id: str) -> None:
    """Never fails. If the replica has crashed, the request's own stream reports that."""
    request = pb.AcknowledgeRequest(notice_id=notice_id)
    with suppress(grpc.RpcError):
        await NoticesStub(channel).Acknowledge(request, timeout=_ACKNOWLEDGE_TIMEOUT_S)
