"""Loads the encoder and serves it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_compute.devices import Hardware
from tandem_compute.loading.weights import Weights
from tandem_core.contract import DTYPES, GB
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.server import new_replica_info, serving_grpc
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.health import Health
from tandem_core.runtime.scratch import scratch_folder
from tandem_core.v1.encoder_pb2_grpc import add_EncoderServicer_to_server
from tandem_encoder.families.registry import family_of
from tandem_encoder.media.types import MediaLimits
from tandem_encoder.media.workers import Workers
from tandem_encoder.planning.planner import Planner
from tandem_encoder.service import metrics
from tandem_encoder.service.servicer import EncoderService, OfferLimits
from tandem_encoder.settings import Settings
from tandem_encoder.storage.embedding_cache import EmbeddingCache
from tandem_encoder.storage.source_cache import SourceCache
from tandem_encoder.tower import loading
from tandem_encoder.tower.pipeline import Pipeline

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Health]:
    certificate = Certificate.of_tier(settings.tier_tls_dir, settings.tier_tls_name)
    checkpoint = Checkpoint.find(settings.model)
    family = family_of(checkpoint)
    hardware = Hardware.choose(settings.device, settings.dtype, settings.quantization)
    weights = Weights(checkpoint, hardware.dtype, quantization=hardware.quantization)
    runner = loading.load_tower(
        family,
        weights,
        hardware,
        loading.choose_ops(hardware, settings.kernels, settings.threads),
        cache_bytes=int(settings.embedding_cache_gb * GB),
        deterministic=settings.deterministic,
    )

    with scratch_folder(settings.spool_dir) as folder:
        async with Workers(settings.media_workers, settings.media_timeout) as workers:
            limits = MediaLimits(settings.max_media_pixels, settings.max_media_frames)
            planner = Planner(family, workers, limits)
            store = EmbeddingCache(int(settings.embedding_cache_gb * GB))
            spool = SourceCache(folder, int(settings.spool_gb * GB))
            health, pipeline = Health("encoder"), Pipeline(planner, runner, store)
            service = EncoderService(
                new_replica_info(checkpoint, weights.fingerprint()),
                health,
                DTYPES[hardware.dtype],
                OfferLimits(settings.max_media_items, int(settings.max_media_gb * GB)),
                AdmissionLimit(settings.max_queued_tiles, "tiles queued", "--max-queued-tiles"),
                spool,
                planner,
                store,
                pipeline,
            )
            health.threads, health.queues = [pipeline.progress], service.queues
            metrics.watch(health, pipeline, store, spool)
            address, silence_s = (
                format_address(settings.host, settings.port),
                settings.replica_timeout,
            )
            register = add_EncoderServicer_to_server
            async with serving_grpc(
                "Encoder", register, service, address, health, silence_s, certificate=certificate
            ):
                log.info("Ready on %s", address)
                yield health
