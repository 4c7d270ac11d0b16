"""CORS, which lets web pages on other origins call the API."""

import json
import re
from contextlib import suppress

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tandem_core.errors import StartupError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/?#@*]+", re.ASCII)
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def origins_of(allowed: str | None) -> list[str]:
    """Takes origins with commas, or a JSON list as vLLM does. Returns them as browsers write."""
    given = re.findall(r"[^,\s]+", allowed or "")
    with suppress(ValueError):
        if isinstance(listed := json.loads(allowed or ""), list):
            given = list(map(str, listed))
    origins = [_DEFAULT_PORT.sub(r"\1\2", each.lower().removesuffix("/")) for each in given]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise StartupError(
                f"--allowed-origins has {origin!r}. Write * or a whole origin with no path, such "
                "as https://app.example.com or http://localhost:3000."
            )
    return origins


def with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    """Wrap all other middleware in this. A preflight has no key, and refusals need the headers."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id"],
    )
