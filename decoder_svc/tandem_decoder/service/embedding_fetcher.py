"""Fetches embeddings from an encoder, and checks everything that the encoder sends."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tandem_compute import embeddings
from tandem_core import contract, errors
from tandem_core.rpc.connection_errors import is_crash
from tandem_core.rpc.fetch_data import fetch_method
from tandem_core.rpc.notices import acknowledge
from tandem_core.rpc.pool import LOOK_UP_EVERY_S, PROBE_EVERY_S, Pool, Replica
from tandem_core.runtime.deadlines import Deadline, time_limit
from tandem_core.v1 import encoder_pb2 as pb
from tandem_core.v1.decoder_pb2 import GenerateRequest
from tandem_core.v1.layout_pb2 import EmbeddingShape
from tandem_decoder.engine.request_state import RequestState
from tandem_decoder.service.receive_buffers import ReceiveBuffers

_READ_TIMEOUT_S = 15 * contract.HEARTBEAT_S
_Message = pb.FetchResponse | memoryview  # A view stands for a `data` message.


@dataclass(frozen=True, slots=True)
class EmbeddingFetcher:
    encoders: Pool
    fingerprint: str
    buffers: ReceiveBuffers

    async def fetch(
        self,
        message: GenerateRequest,
        deadline: Deadline,
        request: RequestState,
        handles: list[bytes],
    ) -> None:
        """Adds the embeddings of `handles` to the request.

        Raises EmbeddingGone if the encoder is lost. The gateway then plans the media again.
        """
        started_at = time.perf_counter()
        shapes = {handle: request.inputs.shapes[handle] for handle in handles}
        request.stages.enter("fetch", {"tandem.embeddings": len(shapes)})
        encoder = await self._find(message.encoder.instance_id)
        fetch_request = pb.FetchRequest(
            request_id=message.request_id,
            namespace=message.namespace,
            handles=shapes,
            is_suspect=message.is_suspect_in_encoder,
        )
        headers = request.stages.span.headers
        start_call = fetch_method(encoder.channel)
        call = start_call(fetch_request, timeout=deadline.timeout, metadata=headers)
        reader = _Reader(call, encoder, self.fingerprint, self.buffers)
        try:
            with encoder.counted(), encoder.calling():
                fetched, summary = await reader.receive(shapes)
        except (errors.Unavailable, errors.DeadlineExceeded) as error:
            if is_crash(error) and reader.is_in_tower:
                raise errors.CrashedReplica.of("encoder") from None
            raise errors.EmbeddingGone(str(error)) from None
        finally:
            call.cancel()
        request.stages.enter("queue")
        request.embeddings.update(fetched)
        stats = request.fetch_stats
        stats.encoder_peak = summary.peak
        if request.first_step_at is None:
            stats.fetch_s += time.perf_counter() - started_at
            stats.media_decode_s += summary.media_decode_s
            stats.tower_s += summary.tower_s

    async def _find(self, instance_id: str) -> Replica:
        """Waits briefly for an unknown encoder, which the gateway may have discovered first."""
        pool, deadline = self.encoders, Deadline.after(LOOK_UP_EVERY_S + PROBE_EVERY_S)
        while True:
            known = [r for r in pool.replicas.values() if r.info.instance_id == instance_id]
            if known:
                return max(known, key=lambda replica: replica.is_reachable)
            if instance_id in pool.replaced or not deadline.remaining_s:
                break
            await pool.next_probe(deadline.remaining_s)
        raise errors.EmbeddingGone(
            f"The media was planned by encoder {instance_id[:64]}, which the decoder cannot find. "
            "Give the gateway and the decoder the same --encoder."
        )


@dataclass(slots=True)
class _Reader:
    """Reads a Fetch stream: a header and data for each handle, and then a summary."""

    call: Any
    encoder: Replica
    fingerprint: str
    buffers: ReceiveBuffers
    is_in_tower: bool = False  # While this is true, the request is blamed if the encoder crashes.

    async def receive(
        self, shapes: Mapping[bytes, EmbeddingShape]
    ) -> tuple[dict[bytes, Tensor], pb.FetchSummary]:
        tensors: dict[bytes, Tensor] = {}
        message = await self._read()
        for handle, shape in shapes.items():
            if isinstance(message, memoryview) or not message.HasField("header"):
                raise errors.ContractViolation(
                    f"The encoder sent {len(tensors)} embeddings, but {len(shapes)} were asked for."
                )
            header = message.header
            contract.check_fingerprint(header.fingerprint, self.fingerprint)
            if header.handle != handle:
                raise errors.ContractViolation(
                    f"The encoder sent handle {header.handle.hex()}, but {handle.hex()} was due."
                )
            contract.check_shape(header.shape, shape, by="the layout")
            tensors[handle], message = await self._receive_rows(shape)
        if isinstance(message, memoryview) or not message.HasField("summary"):
            sent = "data" if isinstance(message, memoryview) else message.WhichOneof("message")
            raise errors.ContractViolation(
                f"After the {len(shapes)} embeddings that were asked for, the encoder sent "
                f"{sent or 'nothing'} instead of its summary."
            )
        return tensors, message.summary

    async def _receive_rows(self, shape: EmbeddingShape) -> tuple[Tensor, _Message]:
        """Returns the rows, and the message that follows them."""
        size = contract.bytes_of(shape)
        rows = embeddings.as_rows(await self.buffers.allocate(size), shape)
        buffer, values = embeddings.as_bytes(rows), rows.flatten()
        received, is_finite = 0, True
        while isinstance(message := await self._read(), memoryview):
            start, received = received, received + len(message)
            if received > size:
                break
            buffer[start:received] = message
            # Check each chunk while it is in the CPU's cache. The event loop then never waits long.
            chunk = values[start // rows.itemsize : received // rows.itemsize]
            is_finite &= embeddings.is_finite(chunk)
        if received != size:
            raise errors.ContractViolation(
                f"An embedding has {received / size * shape.rows:g} rows ({received} bytes), "
                f"but the layout has {shape.rows} rows ({size} bytes)."
            )
        if not is_finite:
            embeddings.check_finite(rows)
        return rows, message

    async def _read(self) -> _Message:
        """Returns the next message that is not a heartbeat, or an empty one at the stream's end."""
        while True:
            async with time_limit(_READ_TIMEOUT_S, f"{self.encoder.name} sent nothing"):
                message = await self.call.read()
            if not isinstance(message, _Message):
                return pb.FetchResponse()
            if isinstance(message, memoryview) or not message.HasField("heartbeat"):
                return message
            if message.heartbeat.HasField("is_in_tower"):
                self.is_in_tower = message.heartbeat.is_in_tower
            # Acknowledge only after setting `is_in_tower`. The tower then runs, and may crash.
            if message.heartbeat.notice_id:
                await acknowledge(self.encoder.channel, message.heartbeat.notice_id)
