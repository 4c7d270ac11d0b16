"""Loads the encoder and serves it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_compute.devices import Hardware
from tandem_compute.loading.weights import Weights
from tandem_core.contract import DTYPES, GB
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.fetch_data import SerializedResponses
from tandem_core.rpc.server import new_replica_info, serving_grpc
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.health import Health
from tandem_core.runtime.scratch import scratch_folder
from tandem_core.v1.encoder_pb2_grpc import add_EncoderServicer_to_server
from tandem_encoder.defaults import Limits
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.types import MediaLimits
from tandem_encoder.media.workers import WorkerPool
from tandem_encoder.planning.planner import Planner
from tandem_encoder.service import metrics
from tandem_encoder.service.servicer import EncoderService
from tandem_encoder.settings import Settings
from tandem_encoder.storage.embedding_cache import EmbeddingCache
from tandem_encoder.storage.source_cache import SourceCache
from tandem_encoder.tower import loading
from tandem_encoder.tower.pipeline import Pipeline

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Health]:
    certificate = Certificate.of_tier(settings.tier_tls_dir, settings.tier_tls_name)
    checkpoint = Checkpoint.from_settings(vars(settings))
    family = family_of(checkpoint)
    hardware = Hardware.choose(settings.device, settings.dtype, settings.quantization)
    weights = Weights(checkpoint, hardware.dtype, quantization=hardware.quantization)
    limits = Limits.choose(settings, is_gpu=hardware.is_gpu)
    cache_bytes, deterministic = int(limits.embedding_cache_gb * GB), settings.deterministic
    # Fused kernels round differently. With --deterministic, the bits must be the same as those of
    # an older encoder in the pool.
    may_fuse = not (deterministic or settings.disable_fused_tower)
    ops = loading.choose_ops(hardware, settings.kernels, settings.threads, may_fuse=may_fuse)
    runner = loading.load_tower(
        family, weights, hardware, ops, cache_bytes=cache_bytes, deterministic=deterministic
    )

    with scratch_folder(settings.spool_dir) as folder:
        workers = WorkerPool(limits.media_workers, settings.media_timeout, settings.media_worker_gb)
        async with workers:
            media_limits = MediaLimits.from_flags(vars(settings))
            planner = Planner(family, workers, media_limits)
            embedding_cache = EmbeddingCache(cache_bytes)
            source_cache = SourceCache(folder, int(settings.spool_gb * GB))
            pipeline = Pipeline(planner, runner, embedding_cache)
            health = Health("encoder")
            queue = AdmissionLimit(limits.max_queued_tiles, "tiles queued", "--max-queued-tiles")
            service = EncoderService(
                settings=settings,
                replica=new_replica_info(checkpoint, weights.fingerprint()),
                health=health,
                dtype=DTYPES[hardware.dtype],
                queue=queue,
                source_cache=source_cache,
                planner=planner,
                embedding_cache=embedding_cache,
                pipeline=pipeline,
            )
            health.threads, health.queues = [pipeline.progress], service.describe_queues
            metrics.watch(health, pipeline, embedding_cache, source_cache)
            address = format_address(settings.host, settings.port)
            async with serving_grpc(
                "Encoder",
                add_EncoderServicer_to_server,
                service,
                address,
                health,
                settings.replica_timeout,
                certificate=certificate,
                interceptors=[SerializedResponses()],
                notices=service.notices,
            ):
                log.info("Ready on %s", address)
                yield health
