"""The Encoder gRPC service. `_encode` and `_fetch` each show a whole call, step by step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, aclosing, closing
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from grpc.aio import ServicerContext

from tandem_compute import usage
from tandem_core.errors import naming_media_item
from tandem_core.rpc import uploads
from tandem_core.rpc.notices import Notices
from tandem_core.rpc.status import reporting_errors
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.fairness import Owner, current_owner
from tandem_core.runtime.health import Health
from tandem_core.telemetry.metrics import counting
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1 import encoder_pb2 as pb
from tandem_core.v1.layout_pb2 import DType
from tandem_core.v1.media_pb2 import UploadRequest
from tandem_core.v1.replica_pb2 import Replica as ReplicaInfo
from tandem_encoder.planning.planner import Planner
from tandem_encoder.planning.resolution import MediaTokenLimit
from tandem_encoder.service import metrics
from tandem_encoder.service.crash_isolation import TowerAnnouncer
from tandem_encoder.service.fetch_stream import FetchStream
from tandem_encoder.service.validation import check_offer
from tandem_encoder.settings import Settings
from tandem_encoder.storage.embedding_cache import EmbeddingCache
from tandem_encoder.storage.leases import Leases, units_by_key
from tandem_encoder.storage.source_cache import CachedSource, SourceCache
from tandem_encoder.tower.pipeline import Pipeline
from tandem_encoder.tower.stage_timer import StageTimer

_EncodeContext: TypeAlias = ServicerContext[Any, pb.EncodeResponse]


@dataclass(kw_only=True)
class EncoderService:
    settings: Settings
    replica: ReplicaInfo
    health: Health
    dtype: DType.ValueType
    queue: AdmissionLimit  # The tiles that the tower may have to encode for open requests.
    source_cache: SourceCache
    planner: Planner
    embedding_cache: EmbeddingCache
    pipeline: Pipeline
    notices: Notices = field(default_factory=Notices)
    leases: Leases = field(default_factory=Leases)
    open_requests: int = 0

    async def Encode(self, _: object, context: _EncodeContext) -> None:
        self.open_requests += 1
        try:
            async with reporting_errors(context):
                # Read before refusing, as a caller that is still writing can miss the error.
                offer = await uploads.read_message(context, "offer")
                with counting(metrics.ERRORS):
                    async with self.health.call():
                        await self._encode(offer, context)
        finally:
            self.open_requests -= 1
        # The gateway ends this call by cancelling it. If the handler returned first, grpcio would
        # start to send a status, and leak 96 bytes when that is cancelled.
        await uploads.wait_for_cancellation()

    async def _encode(self, offer: pb.Offer, context: _EncodeContext) -> None:
        """Plans a request's media and holds its lease. The tower runs later, in Fetch."""
        caller = TraceSpan.of_caller(context.invocation_metadata())
        check_offer(offer, self.settings)
        current_owner.set(owner := Owner(offer.tenant, offer.request_id))
        sources = [item.source for item in offer.items]
        await self.source_cache.wait_for_other_uploads(offer.namespace, sources)
        with self.source_cache.reserve(offer.namespace, sources) as files:
            # Admit. The cost is unknown until the media is planned, so each new file counts as
            # one tile. A full encoder can then refuse the request before the upload.
            new_files = sum(not file.is_complete for file in set(files))
            if new_files:
                if offer.is_resumed or not offer.is_admitted:
                    self.queue.check(new_files, offer.tenant, is_resumed=offer.is_resumed)
                # Receive the files that are not in the source cache. They count once they are
                # here, so that a slow upload keeps no other request out.
                with caller.child("upload") as span:
                    span.set({"tandem.bytes": await self._receive(offer, files, context)})

            # Plan: choose each item's frames and resolution.
            with self._queued(offer, new_files):
                offered = [(item, file.path) for item, file in zip(offer.items, files, strict=True)]
                with caller.child("layout", {"tandem.media_items": len(offered)}):
                    items = await self.planner.plan(
                        offered,
                        MediaTokenLimit.from_offer(offer),
                        verify=not offer.skips_verification,
                    )
            scope = offer.namespace + self.replica.fingerprint.encode()
            layouts = [self.planner.layout_message(item, scope, self.dtype) for item in items]

            # Admit again at the real cost. Hold the lease until the gateway closes the stream.
            units = units_by_key(offer.namespace, items, layouts, files)
            cost = sum(u.tiles for u in units.values() if not self.embedding_cache.get(u.key))
            with self._queued(offer, cost), self.leases.hold(owner, units):
                plan = pb.Plan(encoder=self.replica, layouts=layouts)
                await context.write(pb.EncodeResponse(plan=plan))
                await context.read()

    def _queued(self, offer: pb.Offer, tiles: int) -> AbstractContextManager[None]:
        return self.queue.holding(
            tiles,
            is_admitted=offer.is_admitted or not tiles,
            is_resumed=offer.is_resumed and tiles > 0,
            tenant=offer.tenant,
        )

    async def _receive(
        self, offer: pb.Offer, files: Sequence[CachedSource], context: _EncodeContext
    ) -> int:
        """Asks the gateway for each incomplete file. Returns the number of bytes received."""
        size = 0
        for item, file in zip(offer.items, files, strict=True):
            if file.is_complete:
                continue
            if item.source.size_bytes:
                await context.write(pb.EncodeResponse(upload=UploadRequest(source=item.source)))
            with naming_media_item(item.name):
                await self.source_cache.fill(file, uploads.read_chunks(context, item.source))
            size += item.source.size_bytes
        return size

    async def Fetch(self, request: pb.FetchRequest, context: ServicerContext[Any, bytes]) -> None:
        caller = TraceSpan.of_caller(context.invocation_metadata())
        stream = FetchStream(context, self.replica.fingerprint)
        async with reporting_errors(context):
            with counting(metrics.ERRORS), caller.child("encode") as span:
                async with self.health.call(is_new_work=False):
                    with closing(stream):
                        summary = await self._fetch(request, stream, span)
                        span.end()  # The decoder cancels the call when it has the summary.
                        await stream.write(pb.FetchResponse(summary=summary))

    async def _fetch(
        self, request: pb.FetchRequest, stream: FetchStream, span: TraceSpan
    ) -> pb.FetchSummary:
        """Sends a decoder the embedding of each handle, and computes those that are not cached."""
        current_owner.set(self.leases.owner_of(request.request_id))
        # Look in the embedding cache. The request's lease says how to compute the rest.
        keys = [(request.namespace, handle) for handle in request.handles]
        cached = {key: found for key in keys if (found := self.embedding_cache.get(key))}
        span.set({"tandem.embeddings": len(keys), "tandem.cached_embeddings": len(cached)})
        missing = self.leases.look_up(request.request_id, [k for k in keys if k not in cached])
        metrics.EMBEDDINGS.labels("cache").inc(len(cached))
        metrics.EMBEDDINGS.labels("tower").inc(len(missing))

        timer = StageTimer(self.pipeline.busy_s)
        announcer = TowerAnnouncer(stream, self.notices, request.is_suspect)
        # Pin the files, because the lease can close while a worker is reading them.
        with self.source_cache.pin([unit.source for unit in missing]), timer.traced_under(span):
            # Decode the media and run the tower.
            computed = self.pipeline.encode(
                missing, timer, announcer.in_tower, is_suspect=request.is_suspect
            )
            async with aclosing(computed):
                # Send the embeddings in the order of the handles, each as soon as it is ready.
                for handle, key in zip(request.handles, keys, strict=True):
                    embedding = cached.get(key) or await stream.next_with_heartbeats(computed)
                    await stream.send_embedding(handle, embedding)
        return pb.FetchSummary(
            media_decode_s=timer.seconds("media_decode"),
            tower_s=timer.seconds("tower"),
            peak=usage.peak_memory(),
        )

    async def DescribeEncoder(self, request: object, context: object) -> pb.DescribeEncoderResponse:
        return pb.DescribeEncoderResponse(
            replica=self.replica,
            condition=self.health.condition,
            open_requests=self.open_requests,
            open_leases=len(self.leases),
            queued_units=self.queue.used,
            stored_embedding_bytes=self.embedding_cache.used,
            spooled_source_bytes=self.source_cache.used,
            encoded_units=self.pipeline.encoded_units,
        )

    def describe_queues(self) -> str:
        return (
            f"{self.open_requests} requests open, {len(self.leases)} leases, "
            f"{self.pipeline.fair_share.requests} fetches waiting for the tower, "
            f"{self.queue.used} tiles queued, {self.source_cache.used} bytes spooled"
        )
