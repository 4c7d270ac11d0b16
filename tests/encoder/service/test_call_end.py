"""How the encoder ends an Encode call."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from tandem_core.rpc import uploads
from tandem_core.v1.encoder_pb2 import EncodeRequest
from tandem_encoder.service.servicer import EncoderService
from tests.support.patience import PATIENCE_S


def test_a_call_is_closed_at_its_end_but_sends_no_status_before_its_cancellation(monkeypatch):
    """grpcio leaks memory for each status that it starts to send on a cancelled call."""
    monkeypatch.setattr(uploads, "_CANCELLATION_S", PATIENCE_S)

    async def call():
        has_ended = asyncio.Event()
        encode = mock.AsyncMock(side_effect=lambda *_: has_ended.set())
        servicer = SimpleNamespace(open_requests=0, health=mock.MagicMock(), _encode=encode)
        context = SimpleNamespace(read=mock.AsyncMock(return_value=EncodeRequest(offer={})))
        handler = asyncio.create_task(EncoderService.Encode(servicer, None, context))
        await has_ended.wait()
        return servicer.open_requests, handler.done()

    assert asyncio.run(call()) == (0, False)
