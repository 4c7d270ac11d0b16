"""Refuses a request without a valid API key, before any of its body is read."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem_core.errors import InvalidApiKey
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.api.http.middleware.proxies import route_of
from tandem_gateway.auth import ApiKeys
from tandem_gateway.telemetry import request_record

_PUBLIC_PATHS = {"/", "/health", "/ready", "/metrics", "/docs", "/openapi.json"}


class ApiKeyMiddleware:
    """Stores the caller's Tenant in the scope, where Starlette's `request.auth` finds it."""

    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope)
        is_public_path = route in _PUBLIC_PATHS or route.startswith("/page/")
        try:
            if not (is_public_path and scope["method"] == "GET"):
                headers = Headers(scope=scope).getlist("authorization")
                scope["auth"] = self._keys.authenticate(headers)
                if record := request_record.current.get(None):
                    record.key_label = scope["auth"].label
        except InvalidApiKey as error:
            refusal = error_response(error)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)
