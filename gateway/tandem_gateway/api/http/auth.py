"""Refuses a request without a right key, before any of its body is read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem_core.errors import InvalidApiKey
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.auth import Keys, Tenant

_OPEN_PATHS = {"/", "/health", "/ready", "/metrics", "/docs", "/openapi.json"}
_TENANT = "tandem.tenant"


class KeyCheck:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not _is_open(scope["method"], scope["path"]):
                scope[_TENANT] = self._keys.tenant_of(Headers(scope=scope).getlist("authorization"))
        except InvalidApiKey as error:
            refusal = error_response(error)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def tenant_of(scope: Scope) -> Tenant:
    tenant: Tenant = scope[_TENANT]
    return tenant


def _is_open(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in _OPEN_PATHS or path.startswith("/page/"))
