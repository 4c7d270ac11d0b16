"""A tier's gRPC server, with health checks and reflection."""

import asyncio
import logging
import math
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any
from weakref import WeakSet

import grpc
from grpc_health.v1 import health as grpc_health
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.channels import connection_options
from tandem_core.rpc.notices import Notices
from tandem_core.rpc.tls import Certificate
from tandem_core.runtime.health import Health
from tandem_core.runtime.tasks import exit_if_failed
from tandem_core.v1.notices_pb2_grpc import add_NoticesServicer_to_server
from tandem_core.v1.replica_pb2 import CONDITION_SERVING
from tandem_core.v1.replica_pb2 import Replica as ReplicaInfo

_HEALTH_EVERY_S = 0.2
_STOP_GRACE_S = 0.5  # Time for interrupted calls to send their status.
_UNWIND_S = 1.0


def new_replica_info(checkpoint: Checkpoint, fingerprint: str) -> ReplicaInfo:
    return ReplicaInfo(
        instance_id=uuid.uuid4().hex,
        fingerprint=fingerprint,
        metadata_digest=checkpoint.metadata_digest,
    )


@asynccontextmanager
async def serving_grpc(
    name: str,
    register: Callable[[Any, grpc.aio.Server], None],
    servicer: object,
    target: str,
    health: Health,
    keepalive_s: float,
    can_serve: Callable[[], bool] = lambda: True,
    *,
    certificate: Certificate | None = None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    is_balanced: bool = False,
    notices: Notices | None = None,
    reuse_port: bool = False,
) -> AsyncIterator[None]:
    """Serves `tandem.v1.<name>`. `is_balanced` means that a load balancer may be in front of it.

    A streaming method should be a coroutine that writes to its context, and not a generator.
    Cancellation then unwinds it at once, wherever it is.
    """
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_about_a_caller_leaving)
    options = [
        *connection_options(keepalive_s),
        # A peer with a shorter timeout pings more often, and must not be disconnected for it.
        ("grpc.http2.max_ping_strikes", 0),
        # gRPC's default is on, so a second server would silently take half of the connections.
        ("grpc.so_reuseport", int(reuse_port)),
    ]
    handlers = _Handlers()
    server = grpc.aio.server(options=options, interceptors=[handlers, *interceptors])
    register(servicer, server)
    checks = grpc_health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [f"tandem.v1.{name}", grpc_health.SERVICE_NAME, reflection.SERVICE_NAME]
    if notices:
        add_NoticesServicer_to_server(notices, server)
        names.append("tandem.v1.Notices")
    reflection.enable_server_reflection(names, server)
    try:
        if certificate:
            server.add_secure_port(target, certificate.for_grpc())
        else:
            server.add_insecure_port(target)
    except RuntimeError as error:
        raise StartupError(f"Cannot listen for gRPC on {target}. Is the port in use?") from error
    reporting = asyncio.create_task(_report_health(checks, names[0], health, can_serve))
    reporting.add_done_callback(exit_if_failed)
    await server.start()
    goaway = asyncio.create_task(_send_goaway_at_drain(server, health)) if is_balanced else None
    try:
        yield
    finally:
        reporting.cancel()
        await server.stop(grace=_STOP_GRACE_S)
        if goaway:
            goaway.cancel()
        await handlers.wait()


class _Handlers(grpc.aio.ServerInterceptor):
    """The tasks of a server's calls. `stop` cancels them, but returns before they have ended.

    If the event loop then closed, gRPC would log a traceback for each of them.
    """

    def __init__(self) -> None:
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if task := asyncio.current_task():
            self._tasks.add(task)
        return await continuation(handler_call_details)

    async def wait(self) -> None:
        if tasks := list(self._tasks):
            await asyncio.wait(tasks, timeout=_UNWIND_S)


async def _send_goaway_at_drain(server: grpc.aio.Server, health: Health) -> None:
    """Open calls continue. New calls use a new connection, which can reach another server."""
    await health.draining.wait()
    await server.stop(grace=math.inf)


def _is_not_about_a_caller_leaving(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller leaves just as the call's status is sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


async def _report_health(
    checks: grpc_health.aio.HealthServicer,
    service: str,
    health: Health,
    can_serve: Callable[[], bool],
) -> None:
    """The status of the whole server is its liveness. The status of `service` is its readiness."""
    statuses = health_pb2.HealthCheckResponse
    while True:
        is_ready = health.condition == CONDITION_SERVING and can_serve()
        for name, is_well in (("", not health.is_stalled), (service, is_ready)):
            await checks.set(name, statuses.SERVING if is_well else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_EVERY_S)
