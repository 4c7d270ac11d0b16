"""Adapts a request to what proxies and load balancers send: a path prefix, and HEAD."""

import re

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem_core.errors import StartupError

_PREFIX = re.compile(r"(/(?!\.\.?(/|$))[\w.~:@=+,-]+)*", re.ASCII)
# With one of these, a path that has the prefix could not be told from a path that has not.
_OWN_PATHS = re.compile(
    r"/v1|/(v1/(chat|responses|models|files)|page|docs|health|ready|metrics|tokenize)(/.*)?"
)


def prefix_of(root_path: str | None) -> str:
    prefix = f"/{(root_path or '').strip('/')}".rstrip("/")
    if not _PREFIX.fullmatch(prefix):
        raise StartupError(f"--root-path must be a plain path such as /vision, not {root_path!r}.")
    if _OWN_PATHS.fullmatch(prefix):
        raise StartupError(f"--root-path cannot be {prefix}, because Tandem's routes start so.")
    return prefix


def route_of(scope: Scope) -> str:
    """The request's path without the prefix."""
    path: str = scope["path"]
    return path.removeprefix(scope["root_path"])


class ProxyMiddleware:
    """Puts the prefix back if a proxy has removed it, as ASGI expects. Routes see HEAD as GET."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, prefix, app = scope["path"], self._prefix, self._app
        if scope["method"] == "HEAD":  # Uvicorn keeps the original scope, and so omits the body.
            scope = {**scope, "method": "GET"}
        if path == prefix:  # The chat page's links are relative, so they need the last slash.
            app = RedirectResponse(f"{prefix}/")
        elif prefix:
            path = path if path.startswith(f"{prefix}/") else prefix + path
            scope = {**scope, "root_path": prefix, "path": path}
        await app(scope, receive, send)
