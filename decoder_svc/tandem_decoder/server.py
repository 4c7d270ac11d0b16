"""Loads the decoder and serves it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_core.rpc.pool import Pool
from tandem_core.rpc.server import serving_grpc
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address
from tandem_core.runtime.health import Health
from tandem_core.v1.decoder_pb2_grpc import add_DecoderServicer_to_server
from tandem_decoder.engine.engine import Engine
from tandem_decoder.scheduling.block_pool import BlockPool
from tandem_decoder.scheduling.scheduler import Scheduler
from tandem_decoder.service.servicer import DecoderService
from tandem_decoder.settings import Settings
from tandem_decoder.worker import ranks
from tandem_decoder.worker.loading import Loader

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings, place: ranks.RankPlacement) -> AsyncIterator[Health]:
    certificate = Certificate.of_tier(settings.tier_tls_dir, settings.tier_tls_name)
    encoders = Pool("encoder", settings.encoder, settings.replica_timeout, certificate)
    loader = Loader(settings, place.ranks, place.local)
    with ranks.lead(settings, place, loader) as (model, blocks):
        scheduler = Scheduler(
            BlockPool(blocks),
            loader.token_budget,
            loader.limits.sequences,
            loader.mixed_prefill_budget,
            model.state_slots,
        )
        engine = Engine(model, scheduler, settings.stream_interval)
        health = Health("decoder")
        service = DecoderService(loader.limits, loader, encoders, engine, health)
        health.threads = [engine.progress]
        health.queues = service.describe_queues
        address = format_address(settings.host, settings.port)
        grpc_server = serving_grpc(
            "Decoder",
            add_DecoderServicer_to_server,
            service,
            address,
            health,
            settings.replica_timeout,
            certificate=certificate,
            notices=service.notices,
        )
        with engine.running():
            async with encoders.running(), grpc_server:
                log.info("Ready on %s", address)
                yield health
