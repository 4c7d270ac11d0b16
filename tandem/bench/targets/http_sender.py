"""Sends chat completions to any OpenAI-compatible URL, and times their streams."""

import asyncio
import ipaddress
import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import httpx

from tandem.bench.targets.reply import Failure, Reply
from tandem.bench.targets.sse import StreamParser, failure_from_body
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Json

# Many servers close an idle connection after 5 s. A request sent at that moment would fail.
_KEEP_ALIVE_S = 2
_DRAIN_TIMEOUT_S = 0.05
_MAX_ERROR_BYTES = 1 << 16


class HttpSender:
    """Any number of tasks can send at once. It never retries, and raises only Failure.

    `base_url` is a server's root, or its API's root, such as http://127.0.0.1:8000/v1.
    `timeout_s` limits one whole answer. `authorities` is PEM text that replaces the public CAs.
    """

    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        timeout_s: float = 600,
        authorities: str | None = None,
    ) -> None:
        self.url = _api_root(base_url)
        self.model = model
        self._timeout_s = timeout_s
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        if authorities:
            self._ssl_context = ssl.create_default_context(cadata=authorities)
        else:
            self._ssl_context = httpx.create_ssl_context()
        # Each connection has its own client, because httpx's pool takes time quadratic in its size.
        try:
            self._idle_clients = [self._new_client()]
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise StartupError(f"The proxy in the environment cannot be used: {error}") from None

    async def send(
        self, messages: Sequence[Json], max_tokens: int, fields: Mapping[str, Any] | None = None
    ) -> Reply:
        """`fields` are added to the body, or replace what is in it. A None removes the field."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **(fields or {}),
        }
        content = json.dumps({name: value for name, value in body.items() if value is not None})
        parser = StreamParser(time.perf_counter())
        async with self._request("POST", "chat/completions", content.encode()) as response:
            pieces = response.aiter_bytes()
            while not parser.is_done and (piece := await anext(pieces, None)) is not None:
                parser.add(piece, time.perf_counter())
            parser.add(b"\n", time.perf_counter())  # The last line may have no newline.
            # The connection can be used again only if the response is read to its end.
            with suppress(TimeoutError, httpx.HTTPError):
                async with asyncio.timeout(_DRAIN_TIMEOUT_S):
                    async for _ in pieces:
                        pass
        return parser.reply()

    async def models(self) -> list[Json]:
        """Returns the entries of /v1/models that have an `id`."""
        async with self._request("GET", "models") as response:
            body = await response.aread()
        with suppress(ValueError, TypeError, LookupError):
            return [model for model in json.loads(body)["data"] if isinstance(model["id"], str)]
        raise Failure("bad response", f"{self.url}models is not a list of models.")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        while self._idle_clients:
            await self._idle_clients.pop().aclose()

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, content: bytes | None = None
    ) -> AsyncIterator[httpx.Response]:
        client = self._idle_clients.pop() if self._idle_clients else self._new_client()
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                client.stream(method, self.url.join(path), content=content) as response,
            ):
                if not response.is_success:
                    raise await _failure_from_status(response)
                yield response
        except TimeoutError:
            raise Failure.of_timeout(self._timeout_s) from None
        except (httpx.HTTPError, OSError) as error:
            cause = "no connection" if isinstance(error, httpx.ConnectError) else "connection lost"
            raise Failure(cause, _root_cause(error)) from error
        finally:
            self._idle_clients.append(client)

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers=self._headers,
            verify=self._ssl_context,
            timeout=None,
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_S),
            trust_env=not _is_loopback(self.url.host),  # A proxy cannot reach our localhost.
        )


def _api_root(base_url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(base_url)
        if url.userinfo or url.query:  # The message omits the URL, which may hold a secret.
            raise StartupError("The URL must have no user, password or query. Use --api-key.")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 65536:
            path = url.path.rstrip("/").removesuffix("/chat/completions")
            return url.copy_with(path=f"{path or '/v1'}/", fragment=None)
    shown = "That" if "@" in base_url or "?" in base_url else repr(base_url)
    raise StartupError(f"{shown} is not a URL such as http://127.0.0.1:8000/v1.")


async def _failure_from_status(response: httpx.Response) -> Failure:
    received = b""
    with suppress(httpx.HTTPError):  # The status is the cause, even if the body is incomplete.
        async for piece in response.aiter_bytes():
            received += piece
            if len(received) > _MAX_ERROR_BYTES:
                break
    body: object = received.decode(errors="replace").strip() or response.reason_phrase
    with suppress(ValueError, RecursionError):
        body = json.loads(received)
    return failure_from_body(body, str(response.status_code))


def _root_cause(error: BaseException) -> str:
    """httpx's own message is often empty, or says only that every attempt failed."""
    reason, cause = type(error).__name__, error
    while True:
        reason = str(cause) or reason
        if (deeper := cause.__cause__ or cause.__context__) is None:
            return reason
        cause = deeper.exceptions[0] if isinstance(deeper, BaseExceptionGroup) else deeper


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
