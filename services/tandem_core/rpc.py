"""gRPC set-up, and carrying typed errors across it."""

import asyncio
import logging
import os
import socket
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.rpc.status_pb2 import Status
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tandem_core import errors
from tandem_core.checkpoint import Checkpoint
from tandem_core.errors import DeadlineExceeded, StartupError, TandemError, Unavailable
from tandem_core.v1.errors_pb2 import Error
from tandem_core.v1.replica_pb2 import Replica

MAX_MESSAGE_BYTES = 64 << 20
DESCRIBE_TIMEOUT_S = 10.0

_DETAILS_KEY = "grpc-status-details-bin"
# Clients drop trailers over 8 KiB, and the message is in them three times, once percent-encoded.
_MAX_ERROR_BYTES = 1200

_SHARED_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # Without this one, keepalive never notices a frozen peer.
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
CHANNEL_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
]
_SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Or a second server on the same port would quietly take half the calls.
    ("grpc.so_reuseport", 0),
]

log = logging.getLogger(__name__)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(
            f"Cannot listen on {address(host, port)}: {reason}. Change {flag} or --host."
        ) from error


def channel(target: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(target, options=CHANNEL_OPTIONS)


def new_replica(checkpoint: Checkpoint, dtype: str) -> Replica:
    return Replica(
        instance_id=uuid.uuid4().hex,
        fingerprint=checkpoint.fingerprint(dtype),
        metadata_digest=checkpoint.metadata_digest,
    )


@asynccontextmanager
async def serving(
    name: str, register: Callable[[Any, grpc.aio.Server], None], servicer: object, target: str
) -> AsyncIterator[health.aio.HealthServicer]:
    """Serves `tandem.v1.<name>` with health checks and reflection.

    Streaming methods are coroutines that write to their context, not generators: cancellation
    then unwinds them at once, wherever they are.
    """
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    register(servicer, server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(f"tandem.v1.{name}", health_pb2.HealthCheckResponse.SERVING)
    names = [f"tandem.v1.{name}", health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    try:
        server.add_insecure_port(target)
    except RuntimeError as error:
        raise StartupError(f"Cannot listen for gRPC on {target}. Is the port in use?") from error
    await server.start()
    try:
        yield checks
    finally:
        await server.stop(grace=None)


def as_tandem_error(error: Exception) -> TandemError:
    if isinstance(error, TandemError):
        return error
    log.error("A request failed", exc_info=error)
    return TandemError(f"Internal error ({type(error).__name__}). The server's log has more.")


@asynccontextmanager
async def reporting_errors(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """Ends the call with the status and typed details of whatever goes wrong inside."""
    try:
        yield
    except grpc.aio.InternalError:
        log.debug("The caller left during a read or a write")
    except Exception as raised:
        error = as_tandem_error(raised)
        details = error.to_proto()
        details.message = _shortened(details.message)
        details.param = details.param[:100]
        packed = AnyMessage()
        packed.Pack(details)
        status = Status(code=error.grpc_status.value[0], message=details.message, details=[packed])
        trailers = ((_DETAILS_KEY, status.SerializeToString()),)
        await context.abort(error.grpc_status, details.message, trailers)


def _shortened(message: str) -> str:
    encoded, half = message.encode(), _MAX_ERROR_BYTES // 2
    if len(encoded) <= _MAX_ERROR_BYTES:
        return message
    return (encoded[:half] + b" [...] " + encoded[-half:]).decode(errors="ignore")


@contextmanager
def calling(peer: str) -> Iterator[None]:
    """Raises a failed call's typed error. `peer` is who was called, such as "The encoder at X"."""
    try:
        yield
    except grpc.RpcError as failure:
        raise _typed_error(failure, peer) from None


def task_is_cancelled() -> bool:
    """gRPC raises CancelledError also in a task that is not, if its call was cancelled."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _typed_error(failure: grpc.RpcError, peer: str) -> TandemError:
    trailers: Any = failure.trailing_metadata() or ()
    for key, value in trailers:
        for packed in Status.FromString(value).details if key == _DETAILS_KEY else ():
            if packed.Unpack(details := Error()):
                return errors.from_proto(details)
    if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"{peer} did not answer in time.")
    if failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unavailable(f"{peer} is unavailable: {failure.details()}", retry_after_s=1)
    return TandemError(f"{peer} failed with {failure.code().name}: {failure.details()}")


@asynccontextmanager
async def deadline(seconds: float, complaint: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise DeadlineExceeded(f"{complaint} for {seconds:g} s.") from None
