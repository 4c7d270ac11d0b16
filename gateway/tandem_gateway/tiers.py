"""The gateway's calls to the encoder and the decoder."""

from collections.abc import AsyncGenerator

from tandem_core import contract, rpc
from tandem_core.errors import ContractViolation, ModelMismatch
from tandem_core.v1 import decoder_pb2, encoder_pb2
from tandem_core.v1.decoder_pb2_grpc import DecoderStub
from tandem_core.v1.encoder_pb2_grpc import EncoderStub


class Tiers:
    def __init__(self, encoder: str, decoder: str, metadata_digest: str) -> None:
        self.encoder = EncoderStub(rpc.channel(encoder))
        self._decoder = DecoderStub(rpc.channel(decoder))
        self.encoder_name = f"The encoder at {encoder}"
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
        with rpc.calling(self.encoder_name):
            encoder = await self.encoder.DescribeEncoder(
                encoder_pb2.DescribeEncoderRequest(), timeout=rpc.DESCRIBE_TIMEOUT_S
            )
        contract.check_fingerprint(encoder.replica.fingerprint, decoder.replica.fingerprint)
        return decoder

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
