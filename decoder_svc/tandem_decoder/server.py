"""Loads the decoder and serves it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_core.contract import GB
from tandem_core.rpc.pool import Pool
from tandem_core.rpc.server import new_replica_info, serving_grpc
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.health import Health
from tandem_core.v1.decoder_pb2_grpc import add_DecoderServicer_to_server
from tandem_decoder.engine.engine import Engine
from tandem_decoder.sampling.grammar import Grammars
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.service import metrics
from tandem_decoder.service.embedding_fetcher import EmbeddingFetcher
from tandem_decoder.service.embedding_memory import EmbeddingMemory
from tandem_decoder.service.lifecycle import RequestLifecycle
from tandem_decoder.service.servicer import DecoderService, Queue
from tandem_decoder.service.validation import RequestCheck
from tandem_decoder.settings import Settings
from tandem_decoder.worker import ranks
from tandem_decoder.worker.loading import Loader

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings, place: ranks.Place) -> AsyncIterator[Health]:
    certificate = Certificate.of_tier(settings.tier_tls_dir, settings.tier_tls_name)
    encoders = Pool("encoder", settings.encoder, settings.replica_timeout, certificate)
    loader = Loader(settings, place.ranks, place.local)
    with ranks.leading(settings, place, loader) as (model, blocks):
        scheduler = Scheduler(
            BlockPool(blocks), loader.step_tokens, settings.max_num_seqs, loader.beside_answers
        )
        engine, health = Engine(model, scheduler, settings.stream_interval), Health("decoder")
        service = _service(settings, loader, encoders, engine, health)
        health.threads, health.queues = [engine.progress], service.queues
        address, silence_s = format_address(settings.host, settings.port), settings.replica_timeout
        register = add_DecoderServicer_to_server
        with engine.running():
            async with (
                encoders.running(),
                serving_grpc(
                    "Decoder",
                    register,
                    service,
                    address,
                    health,
                    silence_s,
                    certificate=certificate,
                ),
            ):
                log.info("Ready on %s", address)
                yield health


def _service(
    settings: Settings, loader: Loader, encoders: Pool, engine: Engine, health: Health
) -> DecoderService:
    arch, weights = loader.arch, loader.weights
    replica = new_replica_info(weights.checkpoint, weights.fingerprint())
    keeper = RequestLifecycle(
        EmbeddingMemory(int(settings.embedding_budget_gb * GB)),
        EmbeddingFetcher(encoders, replica.fingerprint),
        Grammars(weights.checkpoint, arch.vocabulary),
        engine,
    )
    metrics.watch(health, engine, keeper.budget)
    queue = Queue(
        AdmissionLimit(settings.max_queued_requests, "requests queued", "--max-queued-requests"),
        AdmissionLimit(settings.max_queued_tokens, "prompt tokens queued", "--max-queued-tokens"),
    )
    check = RequestCheck(arch, weights.dtype_name, replica.fingerprint, loader.needs.max_model_len)
    return DecoderService(replica, health, check, queue, keeper, engine)
