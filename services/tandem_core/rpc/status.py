"""Carries a TandemError across a gRPC call, as a status with details."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
from google.rpc.status_pb2 import Status

from tandem_core import errors
from tandem_core.errors import DeadlineExceeded, InvalidApiKey, TandemError
from tandem_core.rpc.connection_errors import connection_error
from tandem_core.v1.errors_pb2 import Error

_DETAILS_KEY = "grpc-status-details-bin"
# Clients drop trailers over 8 KiB. The message is in them three times, once percent-encoded.
_MAX_ERROR_BYTES = 1200
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # torch raises a plain RuntimeError.

log = logging.getLogger(__name__)


def as_tandem_error(error: Exception) -> TandemError:
    """Logs an unexpected error, and returns one that is safe to show to the caller."""
    if isinstance(error, TandemError):
        return error
    if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        log.error("A request ran out of memory: %s", str(error)[:300])
        return TandemError("The server ran out of memory on this request. Send a smaller one.")
    log.error("A request failed", exc_info=error)
    return TandemError(f"Internal error ({type(error).__name__}). The server's log has more.")


@asynccontextmanager
async def reporting_errors(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """For a server: aborts the call with the status and details of any error in the block."""
    try:
        yield
    except grpc.aio.InternalError:
        log.debug("The caller left during a read or a write")
    except Exception as raised:
        error = as_tandem_error(raised)
        details = error.to_proto()
        details.message = _shortened(details.message)
        details.param = details.param[:100]
        status = Status(code=error.grpc_status.value[0], message=details.message)
        status.details.add().Pack(details)
        trailers = ((_DETAILS_KEY, status.SerializeToString()),)
        await context.abort(error.grpc_status, details.message, trailers)


@contextmanager
def translating_errors(peer: str) -> Iterator[None]:
    """For a caller: raises a failed call's TandemError. `peer` is like "The encoder at X"."""
    try:
        yield
    except grpc.RpcError as failure:
        raise _error_of(failure, peer) from None


def _error_of(failure: grpc.RpcError, peer: str) -> TandemError:
    trailers: Any = failure.trailing_metadata() or ()
    status = Status.FromString(dict(tuple(trailers)).get(_DETAILS_KEY, b""))
    for packed in status.details:
        if packed.Unpack(details := Error()):
            return errors.from_proto(details)
    code, text = failure.code(), failure.details() or ""
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceeded(f"{peer} did not answer in time.")
    if code == grpc.StatusCode.UNAUTHENTICATED:  # A proxy sends this status without details.
        return InvalidApiKey(f"{peer} refused the API key: {text}")
    if error := connection_error(peer, code, text):
        return error
    return TandemError(f"{peer} failed with {code.name}: {text}")


def _shortened(message: str) -> str:
    encoded, half = message.encode(), _MAX_ERROR_BYTES // 2
    if len(encoded) <= _MAX_ERROR_BYTES:
        return message
    return (encoded[:half] + b" [...] " + encoded[-half:]).decode(errors="ignore")
