"""Where a client's calls go: its gateways, and the failover from one to the next."""

import os
import random
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tandem_core.api import api_keys
from tandem_core.errors import (
    Draining,
    InvalidRequest,
    Overloaded,
    PeerLost,
    RateLimited,
    StartupError,
    TandemError,
)
from tandem_core.rpc import tls
from tandem_core.runtime.deadlines import Deadline
from tandem_core.v1.gateway_pb2 import ChatResponse

DEFAULT_ADDRESS = "127.0.0.1:50051"
_DEFAULT_MAX_WAIT_S = 120
_TLS, _PLAIN = "grpcs://", "grpc://"


class BaseClient(ABC):
    """The constructor of Client and AsyncClient."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
        ssl_server_name: str | None = None,
    ) -> None:
        self._target = Target(address, timeout, api_key, ssl_ca_certs, ssl_server_name)
        self._set_up_channels()

    @property
    def address(self) -> str:
        return self._target.address

    @abstractmethod
    def _set_up_channels(self) -> None: ...


class Target:
    """A client's gateways, and the credentials for calling them."""

    def __init__(
        self,
        address: str,
        timeout: float | None,
        api_key: str | None,
        ssl_ca_certs: str | os.PathLike[str] | None,
        ssl_server_name: str | None,
    ) -> None:
        self.address = address
        self.addresses = [each.strip() for each in address.split(",")]
        self.is_closed = False
        self._timeout = timeout
        for each in self.addresses:
            if not _without_scheme(each) or each.lower().startswith(("http://", "https://")):
                raise InvalidRequest(
                    f"{each!r} is not a gateway's gRPC address, such as {DEFAULT_ADDRESS} or "
                    f"{_TLS}HOST:PORT.",
                    param="address",
                )
        asks_for_tls = ssl_ca_certs or ssl_server_name or any(map(_has_tls, self.addresses))
        for each in self.addresses:
            if asks_for_tls and not _has_tls(each):
                raise InvalidRequest(
                    f"TLS is asked for, but {each} would be called without it. Write "
                    f"{_TLS}{_without_scheme(each)}.",
                    param="address",
                )
        try:
            self.metadata = _authorization(api_key)
            authorities = tls.authorities_in(Path(ssl_ca_certs)) if ssl_ca_certs else None
        except StartupError as error:
            raise InvalidRequest(str(error)) from None
        self.trust = tls.Trust(authorities, ssl_server_name) if asks_for_tls else None
        self.addresses = list(map(_without_scheme, self.addresses))
        # All calls use this gateway until it fails. Round-robin would often wait on a frozen one.
        self.current = random.SystemRandom().choice(self.addresses)

    def route(self, timeout: float | None, max_wait: float | None = None) -> "Route":
        deadline = Deadline.after(self._timeout if timeout is None else timeout)
        return Route(self, deadline, _DEFAULT_MAX_WAIT_S if max_wait is None else max_wait)


class Route:
    """The failover state of one call."""

    def __init__(self, target: Target, deadline: Deadline, max_wait_s: float) -> None:
        self.address = target.current
        self.deadline = deadline
        # A caller can send a new request again, but cannot continue an answer that has begun. So
        # only such an answer, or a call that `map` made, waits when the server is full.
        self.waits_for_room = False
        self._target = target
        self._tries = 0
        self._wait_left_s = max_wait_s
        # Kept because it explains more than the connection error that usually follows it.
        self._draining_error: Draining | None = None
        self._metadata = target.metadata + _trace_headers()

    @property
    def peer(self) -> str:
        return f"The gateway at {self.address}"

    @property
    def call_options(self) -> dict[str, Any]:
        return {"timeout": self.deadline.timeout, "metadata": self._metadata}

    def note_response(self, response: object) -> None:
        """A gateway that sends tokens works, so the count of tries starts again."""
        if isinstance(response, ChatResponse) and response.HasField("delta"):
            self._tries, self._draining_error, self.waits_for_room = 0, None, True

    def prepare_retry(self, error: TandemError) -> float:
        """Returns the seconds to wait before the next try, or raises if there must be none."""
        if isinstance(error, Overloaded if self.waits_for_room else RateLimited):
            # Jitter keeps the calls of one client from all returning at the same moment.
            wait_s = error.retry_after_s + random.uniform(0, min(1, error.retry_after_s))
            if 0 < wait_s < min(self._wait_left_s, self.deadline.remaining_s):
                self._wait_left_s -= wait_s
                return wait_s
        self.fail_over(error)
        return 0

    def fail_over(self, error: TandemError) -> None:
        """Switches to the next gateway, or raises if a retry cannot help."""
        self._tries += 1
        if self._target.is_closed or not isinstance(error, PeerLost | Draining):
            raise error from None
        if isinstance(error, Draining):
            self._draining_error = error
        addresses = self._target.addresses
        # Allow one extra try, because one address may lead to several gateways.
        if self._tries > len(addresses):
            raise self._draining_error or error from None
        next_index = (addresses.index(self.address) + 1) % len(addresses)
        self.address = self._target.current = addresses[next_index]


def _trace_headers() -> tuple[tuple[str, str], ...]:
    """Returns the headers of the caller's current span, if the caller uses OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return ()
    from tandem_core.telemetry.tracing import TraceSpan

    return TraceSpan.current().headers


def _has_tls(address: str) -> bool:
    return address.lower().startswith(_TLS)


def _without_scheme(address: str) -> str:
    return address.partition("://")[2] if address.lower().startswith((_TLS, _PLAIN)) else address


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """Uses the first key. The variable may list several, because the gateway reads it too."""
    listed = os.environ.get(api_keys.VARIABLE) if api_key is None else api_key
    return (("authorization", f"Bearer {api_keys.keys_in(listed)[0]}"),) if listed else ()
