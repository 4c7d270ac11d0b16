"""Fetching embeddings from an encoder, and trusting none of what it sends."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tandem_compute import embeddings
from tandem_core import contract, rpc
from tandem_core.errors import ContractViolation, EmbeddingGone
from tandem_core.v1 import encoder_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest
from tandem_core.v1.encoder_pb2_grpc import EncoderStub
from tandem_core.v1.layout_pb2 import EmbeddingShape

_SILENCE_S = 15 * contract.HEARTBEAT_S


class Fetcher:
    def __init__(self, address: str, fingerprint: str) -> None:
        self._peer = f"The encoder at {address}"
        self._stub = EncoderStub(rpc.channel(address))
        self._fingerprint = fingerprint
        self._instance_id = ""

    async def fetch(
        self, request: GenerateRequest, shapes: Mapping[bytes, EmbeddingShape]
    ) -> tuple[dict[bytes, Tensor], pb.FetchSummary]:
        with rpc.calling(self._peer):
            await self._resolve(request.encoder.instance_id)
            call = self._stub.Fetch(
                pb.FetchRequest(
                    request_id=request.request_id, namespace=request.namespace, handles=shapes
                )
            )
            try:
                return await self._receive(call, shapes)
            finally:
                call.cancel()

    async def _resolve(self, instance_id: str) -> None:
        if instance_id != self._instance_id:
            described = await self._stub.DescribeEncoder(
                pb.DescribeEncoderRequest(), timeout=rpc.DESCRIBE_TIMEOUT_S, wait_for_ready=True
            )
            self._instance_id = described.replica.instance_id
        if instance_id != self._instance_id:
            raise EmbeddingGone(
                f"The media was planned by encoder {instance_id}, but the decoder knows only "
                f"{self._instance_id}. Give the gateway and the decoder the same --encoder."
            )

    async def _receive(
        self, call: Any, shapes: Mapping[bytes, EmbeddingShape]
    ) -> tuple[dict[bytes, Tensor], pb.FetchSummary]:
        rows: dict[bytes, Tensor] = {}
        message = await self._read(call)
        for handle, shape in shapes.items():
            if not message.HasField("header"):
                raise ContractViolation(
                    f"The encoder sent {len(rows)} embeddings, but {len(shapes)} were asked for."
                )
            self._check_header(message.header, handle, shape)
            data, size = bytearray(), contract.bytes_of(shape)
            while (message := await self._read(call)).HasField("data"):
                data += message.data
                if len(data) > size:
                    break
            if len(data) != size:
                raise ContractViolation(
                    f"An embedding has {len(data) / size * shape.rows:g} rows ({len(data)} bytes), "
                    f"but the layout has {shape.rows} rows ({size} bytes)."
                )
            rows[handle] = embeddings.from_bytes(data, shape)
            embeddings.check_finite(rows[handle])
        if not message.HasField("summary"):
            raise ContractViolation(
                f"After the {len(shapes)} embeddings that were asked for, the encoder sent "
                f"{message.WhichOneof('message') or 'nothing'} instead of its summary."
            )
        return rows, message.summary

    def _check_header(
        self, header: pb.EmbeddingHeader, handle: bytes, shape: EmbeddingShape
    ) -> None:
        contract.check_fingerprint(header.fingerprint, self._fingerprint)
        if header.handle != handle:
            raise ContractViolation(
                f"The encoder sent handle {header.handle.hex()}, but {handle.hex()} was due."
            )
        contract.check_shape(header.shape, shape, by="the layout")

    async def _read(self, call: Any) -> pb.FetchResponse:
        """The next message but for heartbeats, or an empty one at the stream's end."""
        while True:
            async with rpc.deadline(_SILENCE_S, f"{self._peer} sent nothing"):
                message = await call.read()
            if not isinstance(message, pb.FetchResponse):
                return pb.FetchResponse()
            if not message.HasField("heartbeat"):
                return message
