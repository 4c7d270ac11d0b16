"""gRPC set-up, and carrying typed errors across it."""

import asyncio
import logging
import math
import os
import re
import socket
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.rpc.status_pb2 import Status
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tandem_core import errors
from tandem_core.errors import (
    DeadlineExceeded,
    HandshakeFailed,
    InvalidApiKey,
    PeerLost,
    PeerOutOfReach,
    StartupError,
    TandemError,
)
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.rpc.tls import Certificate, Trust
from tandem_core.runtime.health import Vitals
from tandem_core.v1.errors_pb2 import Error
from tandem_core.v1.replica_pb2 import CONDITION_SERVING, Replica

MAX_MESSAGE_BYTES = 64 << 20
# How long a client and a gateway put up with each other's silence. Between tiers it is a flag.
FRONT_SILENCE_S = 30.0
DESCRIBE_TIMEOUT_S = 10.0

_DETAILS_KEY = "grpc-status-details-bin"
# Clients drop trailers over 8 KiB, and the message is in them three times, once percent-encoded.
_MAX_ERROR_BYTES = 1200

_HEALTH_EVERY_S = 0.2
_LAST_WORDS_S = 0.5  # For calls that have been turned out to send their status.
# grpc.aio puts this in place of a call's real status if a write meets its end (grpc/grpc#36066).
_WRITE_FAILED = "Internal error from Core"
# gRPC gives these the same status as a connection that was reset.
_OUT_OF_REACH = re.compile(
    "timeout|timed out|Connection refused|failed to connect|backends failing"
)
_NO_HANDSHAKE = re.compile(
    "(?:handshake failed|verification check failed)(?:.*OPENSSL_internal:|.*UNAUTHENTICATED:)?(.*)",
    re.IGNORECASE,
)
# All that a caller learns when it is the server that refuses the handshake.
_SHUT_OUT = re.compile(
    "(?:failed to connect|backends failing).*(?:Socket closed|reset by peer|Broken pipe)"
)
_ROUND_ROBIN = '{"loadBalancingConfig": [{"round_robin": {}}]}'
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")

Options = list[tuple[str, int | str]]

log = logging.getLogger(__name__)


def _shared_options(silence_s: float) -> Options:
    """A peer that is frozen or cut off for `silence_s` has its calls ended."""
    third_ms = min(math.ceil(1000 * silence_s / 3), 10**9)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", third_ms),
        ("grpc.keepalive_timeout_ms", 2 * third_ms),
        # Without this one, keepalive never notices a frozen peer.
        ("grpc.http2.ping_timeout_ms", 2 * third_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def channel_options(silence_s: float | None = None) -> Options:
    silence_s = silence_s or FRONT_SILENCE_S
    return [
        *_shared_options(silence_s),
        ("grpc.enable_http_proxy", 0),
        ("grpc.service_config", _ROUND_ROBIN),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 250),
        # Despite its name, how long one attempt to connect may take.
        ("grpc.min_reconnect_backoff_ms", min(math.ceil(1000 * silence_s), 20_000)),
    ]


def _server_options(silence_s: float) -> Options:
    return [
        *_shared_options(silence_s),
        # A peer may have been given a shorter timeout, and so ping more often.
        ("grpc.http2.max_ping_strikes", 0),
        # Or a second server on the same port would quietly take half the calls.
        ("grpc.so_reuseport", 0),
    ]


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


def channel(
    target: str, silence_s: float | None = None, trust: Trust | None = None
) -> grpc.aio.Channel:
    return cast(grpc.aio.Channel, _channel(grpc.aio, target, channel_options(silence_s), trust))


def blocking_channel(target: str, trust: Trust | None = None) -> grpc.Channel:
    return cast(grpc.Channel, _channel(grpc, target, channel_options(), trust))


def _channel(api: Any, target: str, options: Options, trust: Trust | None) -> object:
    if trust is None:
        return api.insecure_channel(target, options)
    if trust.server_name:
        options.append(("grpc.ssl_target_name_override", trust.server_name))
    return api.secure_channel(target, trust.credentials(), options)


def new_replica(checkpoint: Checkpoint, fingerprint: str) -> Replica:
    return Replica(
        instance_id=uuid.uuid4().hex,
        fingerprint=fingerprint,
        metadata_digest=checkpoint.metadata_digest,
    )


@asynccontextmanager
async def serving(
    name: str,
    register: Callable[[Any, grpc.aio.Server], None],
    servicer: object,
    target: str,
    vitals: Vitals,
    silence_s: float,
    can_serve: Callable[[], bool] = lambda: True,
    *,
    certificate: Certificate | None = None,
    interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    is_balanced: bool = False,
) -> AsyncIterator[None]:
    """Serves `tandem.v1.<name>` with health checks and reflection.

    Streaming methods are coroutines that write to their context, not generators: cancellation
    then unwinds them at once, wherever they are. `is_balanced` is for a server whose callers may
    reach another by connecting to the same address again.
    """
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_about_a_caller_leaving)
    server = grpc.aio.server(options=_server_options(silence_s), interceptors=interceptors)
    register(servicer, server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [f"tandem.v1.{name}", health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    try:
        if certificate:
            server.add_secure_port(target, certificate.for_grpc())
        else:
            server.add_insecure_port(target)
    except RuntimeError as error:
        raise StartupError(f"Cannot listen for gRPC on {target}. Is the port in use?") from error
    reporting = asyncio.create_task(_report_health(checks, names[0], vitals, can_serve))
    reporting.add_done_callback(exit_if_failed)
    await server.start()
    parting = asyncio.create_task(_send_callers_away(server, vitals)) if is_balanced else None
    try:
        yield
    finally:
        reporting.cancel()
        await server.stop(grace=_LAST_WORDS_S)
        if parting:
            parting.cancel()


async def _send_callers_away(server: grpc.aio.Server, vitals: Vitals) -> None:
    """Open calls go on, and new ones take a new connection. On the old, all would be refused."""
    await vitals.draining.wait()
    await server.stop(grace=math.inf)


def _is_not_about_a_caller_leaving(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller leaves just as the call's status is sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


async def _report_health(
    checks: health.aio.HealthServicer, service: str, vitals: Vitals, can_serve: Callable[[], bool]
) -> None:
    """As over HTTP: the server's own status means alive, and the service's means ready."""
    statuses = health_pb2.HealthCheckResponse
    while True:
        is_ready = vitals.condition == CONDITION_SERVING and can_serve()
        for name, is_well in (("", not vitals.is_stalled), (service, is_ready)):
            await checks.set(name, statuses.SERVING if is_well else statuses.NOT_SERVING)
        await asyncio.sleep(_HEALTH_EVERY_S)


def exit_if_failed(task: asyncio.Task[None]) -> None:
    """For a task that a tier cannot do without. Living on would only hide its loss."""
    if not task.cancelled() and task.exception():
        log.critical("A background task failed", exc_info=task.exception())
        os._exit(1)


def as_tandem_error(error: Exception) -> TandemError:
    if isinstance(error, TandemError):
        return error
    # torch raises RuntimeError.
    if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        log.error("A request ran out of memory: %s", str(error)[:300])
        return TandemError("The server ran out of memory on this request. Send a smaller one.")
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


def is_crash(error: TandemError) -> bool:
    return isinstance(error, PeerLost) and not isinstance(error, PeerOutOfReach)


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
    if failure.code() == grpc.StatusCode.UNAUTHENTICATED:  # From a proxy in front of it.
        return InvalidApiKey(f"{peer} refused the API key: {failure.details()}")
    if problem := _handshake_problem(failure.details() or ""):
        return HandshakeFailed(peer, problem)
    if failure.details() == _WRITE_FAILED:
        return PeerLost(f"{peer} ended the call during a write.", retry_after_s=1)
    if failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        kind = PeerOutOfReach if _OUT_OF_REACH.search(failure.details() or "") else PeerLost
        return kind(f"{peer} is unavailable: {failure.details()}", retry_after_s=1)
    return TandemError(f"{peer} failed with {failure.code().name}: {failure.details()}")


def _handshake_problem(details: str) -> str | None:
    if _SHUT_OUT.search(details):
        return (
            "does not answer, but closes each connection at once. A server does that if only one "
            "side uses TLS (grpcs://, or --tier-tls-dir between tiers), or if it refuses the "
            "caller's certificate"
        )
    if found := _NO_HANDSHAKE.search(details):
        reason = found[1].removesuffix(": OK").strip(" .:")
        if "WRONG_VERSION_NUMBER" in reason:
            return "failed the TLS handshake, since it does not use TLS"
        return (
            f"failed the TLS handshake ({reason}). Check its certificate's authority, name and "
            "dates"
        )
    return None


@asynccontextmanager
async def deadline(seconds: float, complaint: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise DeadlineExceeded(f"{complaint} for {seconds:g} s.") from None
