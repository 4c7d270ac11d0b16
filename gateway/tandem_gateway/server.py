"""Serves the gateway's two fronts."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from grpc_health.v1.health import aio as health
from grpc_health.v1.health_pb2 import HealthCheckResponse
from pydantic import ValidationError

from tandem_core import media_options, rpc
from tandem_core.checkpoint import Checkpoint, Json
from tandem_core.contract import GB
from tandem_core.errors import InvalidRequest, StartupError, TandemError
from tandem_core.v1.gateway_pb2 import Completion
from tandem_core.v1.gateway_pb2_grpc import add_GatewayServicer_to_server
from tandem_core.v1.media_pb2 import MEDIA_KIND_IMAGE, MEDIA_KIND_VIDEO
from tandem_gateway.chat import Chat
from tandem_gateway.files import Files
from tandem_gateway.grpc_front import GatewayService
from tandem_gateway.http.app import create_app
from tandem_gateway.http.faults import first_fault
from tandem_gateway.http.requests import media_settings_of
from tandem_gateway.http.schema import MediaSettings
from tandem_gateway.tiers import Tiers

_READINESS_EVERY_S = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    model: str
    served_model_name: str | None
    host: str
    port: int
    grpc_port: int
    encoder: str
    decoder: str
    max_body_mb: float
    files_gb: float
    files_ttl: float
    spool_dir: str | None
    media_io_kwargs: Json | None
    mm_processor_kwargs: Json | None
    max_media_tokens: int | None


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[None]:
    defaults = _media_defaults(settings)
    checkpoint = Checkpoint.find(settings.model, weights=False)
    tiers = Tiers(settings.encoder, settings.decoder, checkpoint.metadata_digest)
    chat = Chat(checkpoint, settings.served_model_name or settings.model, tiers, defaults)
    grpc_address = rpc.address(settings.host, settings.grpc_port)
    service = GatewayService(chat)
    with (
        rpc.listen(settings.host, settings.port, "--port") as listener,
        tempfile.TemporaryDirectory(prefix="tandem-files-", dir=settings.spool_dir) as folder,
    ):
        files = Files(Path(folder), int(settings.files_gb * GB), settings.files_ttl)
        app = create_app(chat, files, int(settings.max_body_mb * 10**6))
        http = _HttpServer(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        async with (
            rpc.serving("Gateway", add_GatewayServicer_to_server, service, grpc_address) as checks,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(http.serve([listener]))
            reporting = tasks.create_task(_report_readiness(chat, checks))
            http_address = rpc.address(settings.host, settings.port)
            log.info("Listening on %s for HTTP and on %s for gRPC", http_address, grpc_address)
            yield
            reporting.cancel()
            http.stop()


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process has its own handlers, for both fronts.

    def stop(self) -> None:
        """A client whose answer is cut off sees a broken connection, never a short answer."""
        self.should_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def _report_readiness(chat: Chat, checks: health.HealthServicer) -> None:
    """As over HTTP: the server's own status means alive, and the service's means ready."""
    service = "tandem.v1.Gateway"
    await checks.set(service, HealthCheckResponse.NOT_SERVING)
    while True:
        try:
            await chat.describe()
            await checks.set(service, HealthCheckResponse.SERVING)
        except TandemError:
            await checks.set(service, HealthCheckResponse.NOT_SERVING)
        await asyncio.sleep(_READINESS_EVERY_S)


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
