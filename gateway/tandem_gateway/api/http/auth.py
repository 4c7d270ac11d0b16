"""Refuses a request without a valid API key, before any of its body is read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem_core.errors import InvalidApiKey
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.auth import ApiKeys, Tenant

_PUBLIC_PATHS = {"/", "/health", "/ready", "/metrics", "/docs", "/openapi.json"}
_TENANT = "tandem.tenant"


class ApiKeyMiddleware:
    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not _is_public(scope["method"], scope["path"]):
                headers = Headers(scope=scope).getlist("authorization")
                scope[_TENANT] = self._keys.authenticate(headers)
        except InvalidApiKey as error:
            refusal = error_response(error)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def tenant_of(scope: Scope) -> Tenant:
    tenant: Tenant = scope[_TENANT]
    return tenant


def _is_public(method: str, path: str) -> bool:
    return method in ("GET", "HEAD") and (path in _PUBLIC_PATHS or path.startswith("/page/"))
