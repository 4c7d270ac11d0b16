"""The Encoder service."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from grpc.aio import ServicerContext

from tandem_compute import usage
from tandem_core import contract
from tandem_core.errors import EmbeddingGone, InvalidRequest, MediaTooLarge, naming
from tandem_core.rpc import uploads
from tandem_core.rpc.status import reporting_errors
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.health import Health
from tandem_core.telemetry.metrics import counting
from tandem_core.telemetry.tracing import TraceSpan
from tandem_core.v1 import encoder_pb2 as pb
from tandem_core.v1.layout_pb2 import DType, Layout
from tandem_core.v1.media_pb2 import UploadRequest
from tandem_core.v1.replica_pb2 import Replica as ReplicaInfo
from tandem_encoder.planning.planner import PlannedItem, Planner
from tandem_encoder.planning.resolution import Budget
from tandem_encoder.service import metrics
from tandem_encoder.service.fetch_stream import FetchStream
from tandem_encoder.storage.embedding_cache import EmbeddingCache, Key
from tandem_encoder.storage.leases import Leases, Recipe
from tandem_encoder.storage.source_cache import CachedSource, SourceCache
from tandem_encoder.tower.pipeline import Pipeline
from tandem_encoder.tower.stage_timer import Stages


@dataclass(frozen=True, slots=True)
class OfferLimits:
    max_items: int
    max_item_bytes: int

    def check(self, offer: pb.Offer) -> None:
        if len(offer.items) > self.max_items:
            raise MediaTooLarge(
                f"The request has {len(offer.items)} media items, over the limit of "
                f"{self.max_items}. Send fewer, or raise --max-media-items."
            )
        for item in offer.items:
            size, digest = item.source.size_bytes, item.source.digest
            with naming(item.name):
                if size > self.max_item_bytes:
                    raise MediaTooLarge(
                        f"The file has {size:,} bytes, over the limit of {self.max_item_bytes:,}. "
                        "Send a smaller one, or raise --max-media-gb."
                    )
                if len(digest) != contract.DIGEST_BYTES:
                    raise InvalidRequest(f"The digest has {len(digest)} bytes, and SHA-256 has 32.")
                if item.frame_sizes and sum(item.frame_sizes) != size:
                    raise InvalidRequest(
                        f"frame_sizes add up to {sum(item.frame_sizes)}, not to the {size} bytes."
                    )


class EncoderService:
    def __init__(
        self,
        replica: ReplicaInfo,
        health: Health,
        dtype: DType.ValueType,
        limits: OfferLimits,
        queue: AdmissionLimit,
        spool: SourceCache,
        planner: Planner,
        store: EmbeddingCache,
        pipeline: Pipeline,
    ) -> None:
        self._replica = replica
        self._dtype = dtype
        self._limits = limits
        self._spool = spool
        self._planner = planner
        self._store = store
        self._pipeline = pipeline
        self._health = health
        self._queue = queue
        self._leases = Leases()
        self._open_requests = 0

    def queues(self) -> str:
        return (
            f"{self._open_requests} requests open, {len(self._leases)} leases, "
            f"{self._pipeline.order.requests} fetches waiting for the tower, {self._queue.used} "
            f"tiles queued, {self._spool.used} bytes spooled"
        )

    async def DescribeEncoder(self, request: object, context: object) -> pb.DescribeEncoderResponse:
        return pb.DescribeEncoderResponse(
            replica=self._replica,
            condition=self._health.condition,
            open_requests=self._open_requests,
            open_leases=len(self._leases),
            queued_units=self._queue.used,
            stored_embedding_bytes=self._store.used,
            spooled_source_bytes=self._spool.used,
            encoded_units=self._pipeline.encoded_units,
        )

    async def Encode(self, _: object, context: ServicerContext[Any, pb.EncodeResponse]) -> None:
        self._open_requests += 1
        try:
            async with reporting_errors(context):
                # Read even if it will be refused: a refusal that meets a write can be lost.
                offer = await uploads.read_message(context, "offer")
                with counting(metrics.ERRORS):
                    async with self._health.call():
                        await self._lease(offer, context)
        finally:
            self._open_requests -= 1

    async def Fetch(
        self, request: pb.FetchRequest, context: ServicerContext[Any, pb.FetchResponse]
    ) -> None:
        caller = TraceSpan.of_caller(context.invocation_metadata())
        async with reporting_errors(context):
            with counting(metrics.ERRORS), caller.child("encode") as span:
                stream = FetchStream(context, self._replica.fingerprint, request.is_suspect)
                async with self._health.call(is_new_work=False):
                    with closing(stream):
                        summary = await self._send_rows(request, stream, span)
                        span.end()  # The decoder hangs up at the summary.
                        await stream.write(pb.FetchResponse(summary=summary))

    async def _send_rows(
        self, request: pb.FetchRequest, stream: FetchStream, span: TraceSpan
    ) -> pb.FetchSummary:
        keys = [(request.namespace, handle) for handle in request.handles]
        stored = {key: found for key in keys if (found := self._store.get(key))}
        missing, stages = [key for key in keys if key not in stored], Stages()
        span.set({"tandem.embeddings": len(keys), "tandem.cached_embeddings": len(stored)})
        with self._leased(request.request_id, missing) as recipes, stages.drawn_under(span):
            metrics.EMBEDDINGS.labels("cache").inc(len(stored))
            metrics.EMBEDDINGS.labels("tower").inc(len(missing))
            async with aclosing(
                self._pipeline.encode(recipes, stages, stream.in_tower)
            ) as computed:
                for key in keys:
                    embedding = stored.get(key) or await stream.next_with_heartbeats(computed)
                    await stream.send(key[1], embedding)
        return pb.FetchSummary(
            media_decode_s=stages.seconds("media_decode"),
            tower_s=stages.seconds("tower"),
            peak=usage.peak_memory(),
        )

    async def _lease(
        self, offer: pb.Offer, context: ServicerContext[Any, pb.EncodeResponse]
    ) -> None:
        self._limits.check(offer)
        sources = [item.source for item in offer.items]
        await self._spool.let_uploads_end(offer.namespace, sources)
        with self._spool.reserve(offer.namespace, sources) as files:
            # Its cost is not known yet, but a new file costs something, and is better not uploaded.
            least = sum(not file.is_complete for file in set(files))
            with self._queue.holding(least, is_admitted=offer.is_admitted or not least):
                items = await self._plan(offer, files, context)
            scope = offer.namespace + self._replica.fingerprint.encode()
            layouts = [self._planner.layout_of(item, scope, self._dtype) for item in items]
            recipes = _recipes(offer.namespace, items, layouts, files)
            cost = sum(each.tiles for key, each in recipes.items() if not self._store.get(key))
            with (
                self._queue.holding(cost, is_admitted=offer.is_admitted or not cost),
                self._leases.hold(offer.request_id, recipes),
            ):
                plan = pb.Plan(encoder=self._replica, layouts=layouts)
                await context.write(pb.EncodeResponse(plan=plan))
                await context.read()  # Returns, or is cancelled, when the gateway lets go.

    async def _plan(
        self,
        offer: pb.Offer,
        files: Sequence[CachedSource],
        context: ServicerContext[Any, pb.EncodeResponse],
    ) -> list[PlannedItem]:
        caller = TraceSpan.of_caller(context.invocation_metadata())
        if not all(file.is_complete for file in files):
            with caller.child("upload") as span:
                span.set({"tandem.bytes": await self._receive(offer, files, context)})
        limit = offer.max_media_tokens if offer.HasField("max_media_tokens") else None
        items = [(item, file.path) for item, file in zip(offer.items, files, strict=True)]
        context_tokens = offer.max_model_len or None
        budget = Budget(limit, context_tokens, offer.text_tokens, offer.answer_tokens)
        with caller.child("layout", {"tandem.media_items": len(items)}):
            return await self._planner.plan(items, budget)

    async def _receive(
        self,
        offer: pb.Offer,
        files: Sequence[CachedSource],
        context: ServicerContext[Any, pb.EncodeResponse],
    ) -> int:
        """Asks for the files that are not here yet, and returns their size."""
        size = 0
        for item, file in zip(offer.items, files, strict=True):
            if file.is_complete:
                continue
            if item.source.size_bytes:
                await context.write(pb.EncodeResponse(upload=UploadRequest(source=item.source)))
            with naming(item.name):
                await self._spool.fill(file, uploads.read_chunks(context, item.source))
            size += item.source.size_bytes
        return size

    @contextmanager
    def _leased(self, request_id: str, keys: Sequence[Key]) -> Iterator[list[Recipe]]:
        lease = self._leases.of(request_id)
        if gone := [key for key in keys if key not in lease]:
            raise EmbeddingGone(
                f"{len(gone)} of the handles are neither stored nor leased, such as "
                f"{gone[0][1].hex()}."
            )
        recipes = [lease[key] for key in keys]
        # The lease may close while a worker is still reading.
        with self._spool.pin([recipe.source for recipe in recipes]):
            yield recipes


def _recipes(
    namespace: bytes,
    items: Sequence[PlannedItem],
    layouts: Sequence[Layout],
    files: Sequence[CachedSource],
) -> dict[Key, Recipe]:
    recipes = (
        Recipe((namespace, span.handle), unit.view, span.shape, item, file)
        for item, layout, file in zip(items, layouts, files, strict=True)
        for unit, span in zip(item.arrangement.units, contract.spans_of(layout), strict=True)
    )
    return {recipe.key: recipe for recipe in recipes}
