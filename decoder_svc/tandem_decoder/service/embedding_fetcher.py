"""Fetching embeddings from an encoder, and trusting none of what it sends."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tandem_compute import embeddings
from tandem_core import contract
from tandem_core.errors import (
    ContractViolation,
    CrashedReplica,
    DeadlineExceeded,
    EmbeddingGone,
    Unavailable,
)
from tandem_core.rpc.connection_errors import is_crash
from tandem_core.rpc.pool import LOOK_UP_EVERY_S, PROBE_EVERY_S, Pool, Replica
from tandem_core.runtime.deadlines import Deadline, time_limit
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1 import encoder_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest
from tandem_core.v1.layout_pb2 import EmbeddingShape

_SILENCE_S = 15 * contract.HEARTBEAT_S


class EmbeddingFetcher:
    def __init__(self, encoders: Pool, fingerprint: str) -> None:
        self._encoders = encoders
        self._fingerprint = fingerprint

    async def fetch(
        self,
        request: GenerateRequest,
        shapes: Mapping[bytes, EmbeddingShape],
        deadline: Deadline,
        span: TraceSpan,
    ) -> tuple[dict[bytes, Tensor], pb.FetchSummary]:
        """Losing the encoder is EmbeddingGone, which has the gateway plan the media elsewhere."""
        encoder = await self._find(request.encoder.instance_id)
        asking = pb.FetchRequest(
            request_id=request.request_id,
            namespace=request.namespace,
            handles=shapes,
            is_suspect=request.is_suspect_in_encoder,
        )
        call = encoder.stub.Fetch(asking, timeout=deadline.timeout, metadata=span.headers)
        reader = _Reader(call, encoder.name, self._fingerprint)
        try:
            with encoder.counted(), encoder.calling():
                return await reader.receive(shapes)
        except (Unavailable, DeadlineExceeded) as error:
            if is_crash(error) and reader.is_in_tower:
                raise CrashedReplica.of("encoder") from None
            raise EmbeddingGone(str(error)) from None
        finally:
            call.cancel()

    async def _find(self, instance_id: str) -> Replica:
        """The gateway may have heard of a new encoder a moment before this decoder does."""
        pool, patience = self._encoders, Deadline.after(LOOK_UP_EVERY_S + PROBE_EVERY_S)
        while True:
            if known := [m for m in pool.replicas.values() if m.info.instance_id == instance_id]:
                return max(known, key=lambda replica: replica.is_reachable)
            if instance_id in pool.replaced or not patience.remaining_s:
                break
            await pool.next_probe(patience.remaining_s)
        raise EmbeddingGone(
            f"The media was planned by encoder {instance_id[:64]}, which the decoder cannot find. "
            "Give the gateway and the decoder the same --encoder."
        )


class _Reader:
    def __init__(self, call: Any, peer: str, fingerprint: str) -> None:
        self.is_in_tower = False
        self._call = call
        self._peer = peer
        self._fingerprint = fingerprint

    async def receive(
        self, shapes: Mapping[bytes, EmbeddingShape]
    ) -> tuple[dict[bytes, Tensor], pb.FetchSummary]:
        rows: dict[bytes, Tensor] = {}
        message = await self._read()
        for handle, shape in shapes.items():
            if not message.HasField("header"):
                raise ContractViolation(
                    f"The encoder sent {len(rows)} embeddings, but {len(shapes)} were asked for."
                )
            self._check_header(message.header, handle, shape)
            data, size = bytearray(), contract.bytes_of(shape)
            while (message := await self._read()).HasField("data"):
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

    async def _read(self) -> pb.FetchResponse:
        """The next message but for heartbeats, or an empty one at the stream's end."""
        while True:
            async with time_limit(_SILENCE_S, f"{self._peer} sent nothing"):
                message = await self._call.read()
            if not isinstance(message, pb.FetchResponse):
                return pb.FetchResponse()
            if not message.HasField("heartbeat"):
                return message
            if message.heartbeat.HasField("is_in_tower"):
                self.is_in_tower = message.heartbeat.is_in_tower
