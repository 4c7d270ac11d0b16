"""Downloads http: and https: URLs from the hosts in --allowed-media-domains."""

import ipaddress
import re
import ssl
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from http import HTTPStatus

import httpx

from tandem_core.errors import InvalidMedia, InvalidRequest, StartupError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "tandem"}
_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
# A suffix's last label must start with a letter. Otherwise it could match an IP address.
_RULE = re.compile(
    rf"(?:\*\.(?P<suffix>(?:{_NAME}\.)?[a-z][a-z0-9-]*)|(?P<name>{_NAME})|\[(?P<v6>[0-9a-f:.]+)\])"
    r"(?::(?P<port>[1-9][0-9]{0,4}))?"
)


@dataclass(frozen=True, slots=True)
class _Rule:
    host: str
    is_suffix: bool
    port: int | None  # None allows only the scheme's default port.

    def allows(self, url: httpx.URL) -> bool:
        host, default_port = _canonical_host(url.raw_host.decode()), _DEFAULT_PORTS[url.scheme]
        port = default_port if url.port is None else url.port
        if port != (self.port or default_port):
            return False
        if self.is_suffix:
            return bool(re.fullmatch(_NAME, host)) and host.endswith(f".{self.host}")
        return host == self.host


class WebFetcher:
    def __init__(self, domains: str) -> None:
        self._rules = [_parse_rule(entry.strip().lower()) for entry in domains.split(",")]
        self._tls = ssl.create_default_context()

    def transport(self) -> httpx.AsyncHTTPTransport:
        """An httpx client would keep cookies, log URLs and read proxies from the environment."""
        return httpx.AsyncHTTPTransport(verify=self._tls)

    def check_url(self, text: str, redirected_by: httpx.URL | None = None) -> httpx.URL:
        """Errors name only the host, because the rest of a URL may contain a signature."""
        subject = "The URL redirects to one that" if redirected_by else "The URL"
        try:
            url = redirected_by.join(text) if redirected_by else httpx.URL(text)
            is_http = url.scheme in _DEFAULT_PORTS and bool(url.raw_host.decode("ascii"))
        except (httpx.InvalidURL, ValueError):
            raise InvalidRequest(f"{subject} is malformed.") from None
        if not is_http:
            raise InvalidRequest(f"{subject} does not start with http://HOST or https://HOST.")
        if url.userinfo:
            raise InvalidRequest(f"{subject} has a user name, which is not sent. Use a signed URL.")
        if not any(rule.allows(url) for rule in self._rules):
            raise InvalidRequest(
                f"{subject} is at {_host_of(url)}, which this server does not fetch from. Send "
                "the file's bytes, or have that added to --allowed-media-domains."
            )
        return url

    async def chunks(
        self, transport: httpx.AsyncHTTPTransport, url: httpx.URL, check_size: Callable[[int], None]
    ) -> AsyncGenerator[bytes, None]:
        """Calls `check_size` with the Content-Length before it reads the body."""
        try:
            for _ in range(1 + _MAX_REDIRECTS):
                request = httpx.Request("GET", url, headers=_HEADERS)
                async with aclosing(await transport.handle_async_request(request)) as response:
                    if response.status_code in _REDIRECTS and "location" in response.headers:
                        url = self.check_url(response.headers["location"], redirected_by=url)
                        continue
                    _check_response(response, url)
                    check_size(int(response.headers.get("content-length", 0)))
                    async for chunk in response.aiter_raw():
                        yield chunk
                    return
        except (httpx.HTTPError, OSError, UnicodeError) as error:
            reason = str(error)[:200].rstrip(".") or type(error).__name__
            raise InvalidMedia(f"Fetching from {_host_of(url)} failed: {reason}.") from None
        raise InvalidMedia(f"The URL redirects more than {_MAX_REDIRECTS} times.")


def _check_response(response: httpx.Response, url: httpx.URL) -> None:
    if response.status_code != HTTPStatus.OK:
        raise InvalidMedia(f"{_host_of(url)} answered with status {response.status_code}.")
    # Media is already compressed, and decompressing a body could exceed the size limit.
    if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise InvalidMedia(
            f"{_host_of(url)} sent the file with a Content-Encoding, though asked not to. Store "
            "it as it is, or send its bytes."
        )


def _parse_rule(entry: str) -> _Rule:
    if not (found := _RULE.fullmatch(entry)) or int(found["port"] or 0) > 65535:
        raise StartupError(
            "--allowed-media-domains takes HOST or *.SUFFIX in ASCII, each with an optional "
            f":PORT, not {entry!r}."
        )
    host = _canonical_host(found["suffix"] or found["name"] or found["v6"])
    return _Rule(host, bool(found["suffix"]), int(found["port"]) if found["port"] else None)


def _canonical_host(host: str) -> str:
    with suppress(ValueError):
        return str(ipaddress.IPv6Address(host))
    return host


def _host_of(url: httpx.URL) -> str:
    return url.netloc.decode(errors="replace")[:300]
