"""Typed errors, and the status that each one has on gRPC and HTTP."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import ClassVar

from grpc import StatusCode

from tandem_core.v1 import errors_pb2 as pb


class TandemError(Exception):
    """An error that fails one request. Its message gives the cause and how to fix it."""

    proto_code: ClassVar[pb.ErrorCode.ValueType] = pb.ERROR_CODE_INTERNAL
    grpc_status: ClassVar[StatusCode] = StatusCode.INTERNAL
    http_status: ClassVar[HTTPStatus] = HTTPStatus.INTERNAL_SERVER_ERROR

    def __init__(self, message: str, *, param: str = "", retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.param = param
        self.retry_after_s = retry_after_s

    @property
    def code(self) -> str:
        """The error's code, as the HTTP API also reports it. An example is "invalid_media"."""
        return pb.ErrorCode.Name(self.proto_code).removeprefix("ERROR_CODE_").lower()

    def to_proto(self) -> pb.Error:
        return pb.Error(
            code=self.proto_code,
            message=str(self),
            param=self.param,
            retry_after_s=self.retry_after_s,
            is_draining=isinstance(self, Draining),
            is_full=isinstance(self, Full),
            is_rate_limited=isinstance(self, RateLimited),
        )


class _ClientError(TandemError):
    grpc_status = StatusCode.INVALID_ARGUMENT
    http_status = HTTPStatus.BAD_REQUEST


class InvalidRequest(_ClientError):
    proto_code = pb.ERROR_CODE_INVALID_REQUEST


class ContextLengthExceeded(_ClientError):
    proto_code = pb.ERROR_CODE_CONTEXT_LENGTH_EXCEEDED


class InvalidMedia(_ClientError):
    proto_code = pb.ERROR_CODE_INVALID_MEDIA


class MediaTooLarge(_ClientError):
    proto_code = pb.ERROR_CODE_MEDIA_TOO_LARGE


class InvalidApiKey(TandemError):
    proto_code = pb.ERROR_CODE_INVALID_API_KEY
    grpc_status = StatusCode.UNAUTHENTICATED
    http_status = HTTPStatus.UNAUTHORIZED


class ModelNotFound(TandemError):
    proto_code = pb.ERROR_CODE_MODEL_NOT_FOUND
    grpc_status = StatusCode.NOT_FOUND
    http_status = HTTPStatus.NOT_FOUND

    @classmethod
    def instead_of(cls, asked: str, served: str) -> "ModelNotFound":
        return cls(f"The model {asked!r} is not served here, only {served!r}.", param="model")


class FileNotFound(TandemError):
    proto_code = pb.ERROR_CODE_FILE_NOT_FOUND
    grpc_status = StatusCode.NOT_FOUND
    http_status = HTTPStatus.NOT_FOUND


class ContractViolation(TandemError):
    proto_code = pb.ERROR_CODE_CONTRACT_VIOLATION


class ModelMismatch(TandemError):
    proto_code = pb.ERROR_CODE_MODEL_MISMATCH
    grpc_status = StatusCode.FAILED_PRECONDITION


class EmbeddingGone(TandemError):
    proto_code = pb.ERROR_CODE_EMBEDDING_GONE
    grpc_status = StatusCode.ABORTED
    http_status = HTTPStatus.SERVICE_UNAVAILABLE


class Overloaded(TandemError):
    proto_code = pb.ERROR_CODE_OVERLOADED
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    http_status = HTTPStatus.TOO_MANY_REQUESTS


class Full(Overloaded):
    """The queue is so full that it would also refuse the smallest request."""


class RateLimited(Overloaded):
    """The caller's API key has reached one of its own limits. The server may have room."""


class Unavailable(TandemError):
    proto_code = pb.ERROR_CODE_UNAVAILABLE
    grpc_status = StatusCode.UNAVAILABLE
    http_status = HTTPStatus.SERVICE_UNAVAILABLE


class Draining(Unavailable):
    """The server that was called is shutting down gracefully."""


class PeerLost(Unavailable):
    """The connection to the server that was called broke, or could not be made."""


class PeerOutOfReach(PeerLost):
    """The server is frozen or unreachable. Unlike a crash, this is never blamed on a request."""


class HandshakeFailed(PeerOutOfReach):
    """The server accepts connections, but the TLS handshake fails."""

    def __init__(self, peer: str, problem: str) -> None:
        super().__init__(f"{peer} {problem}.", retry_after_s=1)
        self.problem = problem


class CrashedReplica(TandemError):
    proto_code = pb.ERROR_CODE_CRASHED_REPLICA
    # Clients do not retry these statuses automatically. A retry would crash another replica.
    grpc_status = StatusCode.FAILED_PRECONDITION
    http_status = HTTPStatus.UNPROCESSABLE_ENTITY

    @classmethod
    def of(cls, tier: str) -> "CrashedReplica":
        return cls(
            f"This request was running when one {tier} died, and was running alone when another "
            f"did, so it is not tried again. That {tier}'s log has the cause."
        )


class DeadlineExceeded(TandemError):
    proto_code = pb.ERROR_CODE_DEADLINE_EXCEEDED
    grpc_status = StatusCode.DEADLINE_EXCEEDED
    http_status = HTTPStatus.GATEWAY_TIMEOUT


class StartupError(Exception):
    """A command cannot start with this model or these flags. It is shown without a traceback."""


_BY_CODE = {
    kind.proto_code: kind
    for kind in (*TandemError.__subclasses__(), *_ClientError.__subclasses__())
    if kind is not _ClientError
}


@contextmanager
def naming_media_item(item: str) -> Iterator[None]:
    """Puts a media item's name before the message of any error raised in the block."""
    try:
        yield
    except TandemError as error:
        error.args = (f"{item}: {error}",)
        raise


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to an error message. It is empty if no known name is similar."""
    similar = difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {similar[0]}?" if similar else ""


def from_proto(error: pb.Error) -> TandemError:
    kind = _BY_CODE.get(error.code, TandemError)
    if error.is_draining:
        kind = Draining
    elif error.is_full:
        kind = Full
    elif error.is_rate_limited:
        kind = RateLimited
    return kind(error.message, param=error.param, retry_after_s=error.retry_after_s)
