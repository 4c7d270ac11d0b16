"""Serves the gateway's two fronts."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

import uvicorn
from pydantic import ValidationError

from tandem_core.api import media_options
from tandem_core.contract import GB
from tandem_core.errors import InvalidRequest, StartupError, TandemError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc import uploads
from tandem_core.rpc.channels import CLIENT_KEEPALIVE_S
from tandem_core.rpc.pool import Pool
from tandem_core.rpc.server import serving_grpc
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address, listen_on
from tandem_core.runtime.health import Health
from tandem_core.runtime.scratch import scratch_folder
from tandem_core.runtime.tasks import exit_if_failed
from tandem_core.v1.gateway_pb2 import Completion
from tandem_core.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO
from tandem_gateway.admission import AdmissionController
from tandem_gateway.api.backend import Intake
from tandem_gateway.api.grpc import GatewayService, KeyCheck
from tandem_gateway.api.http.app import create_app
from tandem_gateway.api.http.errors import first_fault
from tandem_gateway.api.http.recording import Recording
from tandem_gateway.api.http.requests import media_settings_of
from tandem_gateway.api.http.schema import MediaSettings
from tandem_gateway.auth import Keys
from tandem_gateway.chat import Chat
from tandem_gateway.dispatch.replicas import ReplicaPools
from tandem_gateway.media.files import Files
from tandem_gateway.media.urls.folder import Folder
from tandem_gateway.media.urls.reader import Limits, UrlReader
from tandem_gateway.media.urls.web import Web
from tandem_gateway.settings import Settings
from tandem_gateway.telemetry import metrics, request_log
from tandem_gateway.telemetry.tier_metrics import Scraper

MB = 10**6
_LAST_BYTES_S = 1.0
# A request sent just as its connection closes is lost, so the caller must be the one to close it.
# httpx keeps an idle connection for 5 s, and Google's load balancers for 600.
_IDLE_CONNECTION_S = 620

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Fronts:
    """What both are made of."""

    chat: Chat
    admission: AdmissionController
    intake: Intake
    scraper: Scraper
    certificate: Certificate | None


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Health]:
    defaults = _media_defaults(settings)
    scraper = Scraper(settings.tier_metrics)
    keys, urls = Keys(settings.api_key), _url_reader(settings)
    outer = Certificate.of_front(settings.ssl_certfile, settings.ssl_keyfile)
    inner = Certificate.of_tier(settings.tier_tls_dir, settings.tier_tls_name)
    encoders = Pool("encoder", settings.encoder, settings.replica_timeout, inner)
    decoders = Pool("decoder", settings.decoder, settings.replica_timeout, inner)
    checkpoint = Checkpoint.find(settings.model, weights=False)
    tiers = ReplicaPools(encoders, decoders, checkpoint.metadata_digest, settings.replica_wait)
    admission = AdmissionController(health := Health("gateway"), int(settings.max_inflight_mb * MB))
    chat = Chat(
        checkpoint, settings.served_model_name or settings.model, tiers, admission, defaults
    )
    health.queues = lambda: (
        f"{health.open_calls} requests open ({admission.in_flight.used} bytes), with calls at "
        f"encoders {encoders.calls()} and decoders {decoders.calls()}"
    )
    metrics.watch(admission, tiers)
    async with (
        request_log.writing(),
        _files(settings) as files,
        encoders.running(),
        decoders.running(),
    ):
        await asyncio.gather(encoders.wait_for_first_probes(), decoders.wait_for_first_probes())
        fronts = _Fronts(chat, admission, Intake(keys, files, urls), scraper, outer)
        async with _http_front(settings, fronts), _grpc_front(settings, fronts):
            ports = (format_address(settings.host, p) for p in (settings.port, settings.grpc_port))
            log.info("Listening on %s for HTTP and on %s for gRPC", *ports)
            yield health


def _url_reader(settings: Settings) -> UrlReader:
    domains, path = settings.allowed_media_domains, settings.allowed_local_media_path
    limits = Limits(int(settings.max_url_mb * MB), settings.url_timeout)
    return UrlReader(Web(domains) if domains else None, Folder(path) if path else None, limits)


@asynccontextmanager
async def _files(settings: Settings) -> AsyncIterator[Files]:
    with scratch_folder(settings.spool_dir) as folder:
        yield Files(folder, int(settings.files_gb * GB), settings.files_ttl)


def _grpc_front(settings: Settings, fronts: _Fronts) -> AbstractAsyncContextManager[None]:
    def can_serve() -> bool:
        with suppress(TandemError):
            return bool(fronts.chat.describe())
        return False

    return serving_grpc(
        "Gateway",
        add_GatewayServicer_to_server,
        GatewayService(fronts.chat, fronts.admission, fronts.intake),
        format_address(settings.host, settings.grpc_port),
        fronts.admission.health,
        CLIENT_KEEPALIVE_S,
        can_serve,
        certificate=fronts.certificate,
        interceptors=[KeyCheck(fronts.intake.keys)] * fronts.intake.keys.are_needed,
        is_balanced=True,
    )


@asynccontextmanager
async def _http_front(settings: Settings, fronts: _Fronts) -> AsyncIterator[None]:
    with listen_on(settings.host, settings.port, "--port") as listener:
        _drop_clients_that_stop_reading(listener)
        scraper, max_body_bytes = fronts.scraper, int(settings.max_body_mb * MB)
        app = create_app(fronts.chat, fronts.admission, scraper, fronts.intake, max_body_bytes)
        config = uvicorn.Config(
            Recording(app),
            log_config=None,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        config.load()
        config.ssl = fronts.certificate.for_http() if fronts.certificate else None
        http = _HttpServer(config)
        running = asyncio.create_task(http.serve([listener]))
        running.add_done_callback(exit_if_failed)
        try:
            yield
        finally:
            await http.stop()
            await running


def _drop_clients_that_stop_reading(listener: socket.socket) -> None:
    """The system then closes a connection that has taken nothing for so long. Linux has it."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        timeout_ms = int(1000 * uploads.IDLE_TIMEOUT_S)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has its own handlers, for both fronts.

    async def stop(self) -> None:
        """A client whose answer is cut off sees a broken connection, never a short answer."""
        self.should_exit = True
        transports = [connection.transport for connection in self.server_state.connections]
        if any(transport.get_write_buffer_size() for transport in transports):
            await asyncio.sleep(_LAST_BYTES_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _media_defaults(settings: Settings) -> Completion:
    given = {name: getattr(settings, name) for name in MediaSettings.model_fields}
    try:
        defaults = media_settings_of(MediaSettings.model_validate(given))
        media_options.check(defaults.image_options, MEDIA_KIND_IMAGE)
        media_options.check(defaults.video_options, MEDIA_KIND_VIDEO)
    except ValidationError as error:
        raise StartupError(str(first_fault(error.errors()))) from None
    except InvalidRequest as error:
        raise StartupError(str(error)) from None
    return defaults
