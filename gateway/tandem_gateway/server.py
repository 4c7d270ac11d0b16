"""Builds the gateway from its settings, and runs its HTTP and gRPC servers."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress

import uvicorn
from pydantic import ValidationError

from tandem_core.api import media_options
from tandem_core.errors import InvalidRequest, StartupError, TandemError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc import uploads
from tandem_core.rpc.channels import CLIENT_KEEPALIVE_S
from tandem_core.rpc.pool import Pool
from tandem_core.rpc.server import serving_grpc
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.addresses import format_address, listen_on
from tandem_core.runtime.health import Health
from tandem_core.runtime.tasks import exit_if_failed
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO
from tandem_gateway.admission import AdmissionController
from tandem_gateway.api.backend import Backend
from tandem_gateway.api.first_messages import FirstMessages
from tandem_gateway.api.grpc import ApiKeyInterceptor, GatewayServicer, add_to_server
from tandem_gateway.api.http.app import create_app
from tandem_gateway.api.http.chat_completions.requests import media_settings_of
from tandem_gateway.api.http.errors import from_validation_errors
from tandem_gateway.api.http.middleware.cors import origins_of, with_cors
from tandem_gateway.api.http.middleware.proxies import ProxyMiddleware, prefix_of
from tandem_gateway.api.http.middleware.recording import RecordingMiddleware
from tandem_gateway.api.http.protocol import LimitedHeadersProtocol
from tandem_gateway.api.http.schema import MediaSettings
from tandem_gateway.api.key_limits import limits_by_label
from tandem_gateway.auth import ApiKeys
from tandem_gateway.chat import Chat
from tandem_gateway.dispatch.replicas import ReplicaPools
from tandem_gateway.inputs.processor import InputProcessor
from tandem_gateway.media.items import MediaDefaults
from tandem_gateway.media.urls.folder import LocalFolder
from tandem_gateway.media.urls.reader import UrlReader
from tandem_gateway.media.urls.web import WebFetcher
from tandem_gateway.multiprocess.placement import Placement
from tandem_gateway.settings import MB, Settings
from tandem_gateway.state import open_state
from tandem_gateway.telemetry import metrics, request_log
from tandem_gateway.telemetry.tier_metrics import Scraper

_FLUSH_S = 1.0
# The client must be the one to close an idle connection, or a request sent just then is lost.
# httpx keeps an idle connection for 5 s, and Google's load balancers for 600.
_IDLE_CONNECTION_S = 620

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving(settings: Settings, placement: Placement | None = None) -> AsyncIterator[Health]:
    """`placement` is given if this is one of several processes (--api-server-count)."""
    defaults = _media_defaults(settings)
    scraper = Scraper(settings.tier_metrics)
    keys, urls = ApiKeys(settings.api_key, settings.api_key_labels), _url_reader(settings)
    if not (keys.are_required or (placement and placement.index)):
        _warn_of_unread_key()
    key_limits = limits_by_label(settings, keys.labels)
    api_certificate = Certificate.of_api(settings.ssl_certfile, settings.ssl_keyfile)
    tier_certificate = Certificate.of_tier(settings.tier_tls_dir, settings.tier_tls_name)
    encoders = Pool("encoder", settings.encoder, settings.replica_timeout, tier_certificate)
    decoders = Pool("decoder", settings.decoder, settings.replica_timeout, tier_certificate)
    checkpoint = Checkpoint.from_settings(vars(settings), weights=False)
    pools = ReplicaPools(encoders, decoders, checkpoint.metadata_digest, settings.replica_wait)
    health = Health("gateway")
    inputs = InputProcessor(checkpoint, _model_names(settings), pools, defaults)
    with request_log.writing(), open_state(settings, placement, len(keys.labels)) as state:
        max_bytes = int(settings.max_inflight_mb * MB)
        admission = AdmissionController(health, state.ledger, max_bytes, key_limits)
        chat = Chat(inputs, pools, state.quarantine)
        backend = Backend(chat, admission, keys, urls, state)
        health.queues = lambda: (
            f"{health.open_calls} requests open ({state.ledger.total_bytes} bytes), with calls at "
            f"encoders {encoders.calls()} and decoders {decoders.calls()}"
        )
        metrics.add_gauges(admission, (encoders, decoders), pools.counts)
        metrics.add_keys(keys.labels, state.ledger)
        async with encoders.running(), decoders.running():
            await asyncio.gather(encoders.wait_for_first_probes(), decoders.wait_for_first_probes())
            await state.wait_for_other_processes()
            async with (
                _serving_http(settings, backend, scraper, api_certificate),
                _serving_grpc(settings, backend, api_certificate),
                state.running(chat.describe),
            ):
                if not placement:  # Otherwise the parent process logs this, once.
                    http = format_address(settings.host, settings.port)
                    grpc = format_address(settings.host, settings.grpc_port)
                    log.info("Listening on %s for HTTP and on %s for gRPC", http, grpc)
                yield health


def _model_names(settings: Settings) -> list[str]:
    aliases = filter(None, map(str.strip, (settings.served_model_aliases or "").split(",")))
    return list(dict.fromkeys([settings.served_model_name or settings.model, *aliases]))


def _warn_of_unread_key() -> None:
    """To use the key would lock out the clients of a server that is open today."""
    if os.environ.get("VLLM_API_KEY"):
        log.critical(  # No --log-level hides this level.
            "WARNING: THIS SERVER IS OPEN TO ANYONE WHO CAN REACH IT. VLLM_API_KEY is set, but "
            'Tandem does not read it. To require that key, set TANDEM_API_KEY="$VLLM_API_KEY"'
        )


def _url_reader(settings: Settings) -> UrlReader:
    domains, path = settings.allowed_media_domains, settings.allowed_local_media_path
    web = WebFetcher(domains) if domains else None
    folder = LocalFolder(path) if path else None
    return UrlReader(web, folder, int(settings.max_url_mb * MB), settings.url_timeout)


def _serving_grpc(
    settings: Settings, backend: Backend, certificate: Certificate | None
) -> AbstractAsyncContextManager[None]:
    def can_serve() -> bool:
        with suppress(TandemError):
            return bool(backend.describe())
        return False

    uncounted_bytes = int(settings.max_inflight_mb * MB / 4 / settings.api_server_count)
    return serving_grpc(
        "Gateway",
        add_to_server,
        GatewayServicer(backend, FirstMessages(uncounted_bytes)),
        format_address(settings.host, settings.grpc_port),
        backend.admission.health,
        CLIENT_KEEPALIVE_S,
        can_serve,
        certificate=certificate,
        interceptors=[ApiKeyInterceptor(backend.keys)] if backend.keys.are_required else [],
        is_balanced=True,
        reuse_port=settings.api_server_count > 1,
    )


@asynccontextmanager
async def _serving_http(
    settings: Settings, backend: Backend, scraper: Scraper, certificate: Certificate | None
) -> AsyncIterator[None]:
    reuse_port = settings.api_server_count > 1
    origins, prefix = origins_of(settings.allowed_origins), prefix_of(settings.root_path)
    with listen_on(settings.host, settings.port, "--port", reuse_port=reuse_port) as listener:
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that stops reading.
            timeout_ms = int(1000 * uploads.IDLE_TIMEOUT_S)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        app = create_app(backend, scraper, int(settings.max_body_mb * MB))
        config = uvicorn.Config(
            with_cors(ProxyMiddleware(RecordingMiddleware(app), prefix), origins),
            http=LimitedHeadersProtocol,
            log_config=None,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_IDLE_CONNECTION_S,
        )
        config.load()
        config.ssl = certificate.for_http() if certificate else None
        http = _HttpServer(config)
        running = asyncio.create_task(http.serve([listener]))
        running.add_done_callback(exit_if_failed)
        try:
            yield
        finally:
            await http.stop()
            await running


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has its own signal handlers, which stop both servers.

    async def stop(self) -> None:
        """Aborts the connections, so that no client mistakes a partial response for a whole one."""
        self.should_exit = True
        transports = [connection.transport for connection in self.server_state.connections]
        if any(transport.get_write_buffer_size() for transport in transports):
            await asyncio.sleep(_FLUSH_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _media_defaults(settings: Settings) -> MediaDefaults:
    given = {name: getattr(settings, name) for name in MediaSettings.model_fields}
    try:
        defaults = media_settings_of(MediaSettings.model_validate(given))
        media_options.check(defaults.image_options, MEDIA_KIND_IMAGE)
        media_options.check(defaults.video_options, MEDIA_KIND_VIDEO)
    except ValidationError as error:
        raise StartupError(str(from_validation_errors(error.errors()))) from None
    except InvalidRequest as error:
        raise StartupError(str(error)) from None
    return MediaDefaults(
        defaults.image_options,
        defaults.video_options,
        settings.max_media_tokens,
        settings.max_images,
        settings.max_videos,
    )
