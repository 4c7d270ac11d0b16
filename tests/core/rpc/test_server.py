import asyncio

from tandem_core.rpc.channels import open_channel
from tandem_core.rpc.server import serving_grpc
from tandem_core.runtime.health import Health
from tandem_core.v1.decoder_pb2 import StreamTokensRequest
from tandem_core.v1.decoder_pb2_grpc import (
    DecoderServicer,
    DecoderStub,
    add_DecoderServicer_to_server,
)
from tests.support.patience import PATIENCE_S
from tests.support.tiers.ports import free_ports


class SlowToUnwind(DecoderServicer):
    def __init__(self):
        self.is_open = asyncio.Event()

    async def StreamTokens(self, request, context):
        self.is_open.set()
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(10_000):
                await asyncio.sleep(0)
            self.is_open.clear()


def test_a_server_stops_only_when_the_calls_that_it_cancels_have_ended(monkeypatch):
    """Otherwise the event loop closes under them, and gRPC logs a traceback."""
    monkeypatch.setattr("tandem_core.rpc.server._UNWIND_S", PATIENCE_S)

    async def scenario():
        servicer, address = SlowToUnwind(), f"127.0.0.1:{free_ports(1)[0]}"
        wiring = add_DecoderServicer_to_server, servicer, address, Health("decoder"), PATIENCE_S
        async with open_channel(address) as channel:
            async with serving_grpc("Decoder", *wiring):
                call = DecoderStub(channel).StreamTokens(StreamTokensRequest())
                await servicer.is_open.wait()
            assert not servicer.is_open.is_set()
            call.cancel()

    asyncio.run(scenario())
