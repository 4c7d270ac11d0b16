"""The gateway's calls to the encoder and the decoder."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

import grpc

from tandem_core import contract, rpc, uploads
from tandem_core.errors import ContractViolation, ModelMismatch, naming
from tandem_core.v1 import decoder_pb2, encoder_pb2
from tandem_core.v1.decoder_pb2_grpc import DecoderStub
from tandem_core.v1.encoder_pb2_grpc import EncoderStub
from tandem_core.v1.media_pb2 import Source, UploadChunk

ReadSource = Callable[[Source], AsyncGenerator[bytes, None]]
_EncodeCall = grpc.aio.StreamStreamCall[encoder_pb2.EncodeRequest, encoder_pb2.EncodeResponse]


class Tiers:
    def __init__(self, encoder: str, decoder: str, metadata_digest: str) -> None:
        self._encoder = EncoderStub(rpc.channel(encoder))
        self._decoder = DecoderStub(rpc.channel(decoder))
        self._encoder_name = f"The encoder at {encoder}"
        self._decoder_name = f"The decoder at {decoder}"
        self._metadata_digest = metadata_digest

    async def describe_decoder(self) -> decoder_pb2.DescribeDecoderResponse:
        with rpc.calling(self._decoder_name):
            decoder = await self._decoder.DescribeDecoder(
                decoder_pb2.DescribeDecoderRequest(), timeout=rpc.DESCRIBE_TIMEOUT_S
            )
        if decoder.replica.metadata_digest != self._metadata_digest:
            raise ModelMismatch(
                f"The gateway's configs and tokenizer have digest {self._metadata_digest}, but the "
                f"decoder's have {decoder.replica.metadata_digest}. Start both with the same model."
            )
        return decoder

    async def check_ready(self) -> decoder_pb2.DescribeDecoderResponse:
        decoder = await self.describe_decoder()
        with rpc.calling(self._encoder_name):
            encoder = await self._encoder.DescribeEncoder(
                encoder_pb2.DescribeEncoderRequest(), timeout=rpc.DESCRIBE_TIMEOUT_S
            )
        contract.check_fingerprint(encoder.replica.fingerprint, decoder.replica.fingerprint)
        return decoder

    @asynccontextmanager
    async def lease(
        self, offer: encoder_pb2.Offer, read_source: ReadSource
    ) -> AsyncIterator[encoder_pb2.Plan]:
        """Plans the media. The decoder can fetch its handles for as long as this is open."""
        if not offer.items:
            yield encoder_pb2.Plan()
            return
        call = self._encoder.Encode()
        try:
            with rpc.calling(self._encoder_name):
                await uploads.write_quietly(call, encoder_pb2.EncodeRequest(offer=offer))
                while (reply := await _read(call)).HasField("upload"):
                    with naming(_name_of(reply.upload.source, offer)):
                        await _upload(call, read_source(reply.upload.source))
            _check_plan(reply.plan, offer)
            yield reply.plan
        finally:
            call.cancel()

    async def generate(
        self, request: decoder_pb2.GenerateRequest
    ) -> AsyncGenerator[decoder_pb2.GenerateResponse, None]:
        call = self._decoder.Generate(request)
        try:
            with rpc.calling(self._decoder_name):
                while isinstance(response := await call.read(), decoder_pb2.GenerateResponse):
                    yield response
                    if response.finish_reason:
                        return
            raise ContractViolation("The decoder ended its stream without a finish reason.")
        finally:
            call.cancel()


async def _read(call: _EncodeCall) -> encoder_pb2.EncodeResponse:
    """The next message, or an empty one at the stream's end."""
    reply = await call.read()
    return reply if isinstance(reply, encoder_pb2.EncodeResponse) else encoder_pb2.EncodeResponse()


def _name_of(source: Source, offer: encoder_pb2.Offer) -> str:
    for item in offer.items:
        if item.source == source:
            return item.name
    raise ContractViolation(f"The encoder asked for {source.digest.hex()}, which was not offered.")


async def _upload(call: _EncodeCall, chunks: AsyncGenerator[bytes, None]) -> None:
    async with aclosing(chunks):
        async for data in chunks:
            message = encoder_pb2.EncodeRequest(chunk=UploadChunk(data=data))
            if not await uploads.write_quietly(call, message):
                return


def _check_plan(plan: encoder_pb2.Plan, offer: encoder_pb2.Offer) -> None:
    if len(plan.layouts) != len(offer.items):
        raise ContractViolation(
            f"The encoder sent {len(plan.layouts)} layouts for {len(offer.items)} media items."
        )
    for item, layout in zip(offer.items, plan.layouts, strict=True):
        with naming(item.name):
            if not (spans := contract.spans_of(layout)):
                raise ContractViolation("The layout has 0 spans, and needs at least 1.")
            for span in spans:
                contract.check_span(span)
