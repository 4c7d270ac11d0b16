"""The chat page's files."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Should a model's words ever be taken for markup, they still could not run or load anything.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    folder = resources.files("tandem_gateway.api") / "page"

    @routes.get("/page/{name}")
    def asset(name: str) -> Response:
        for file in folder.iterdir():
            if file.name == name and (kind := _TYPES.get(PurePath(name).suffix)):
                return Response(file.read_bytes(), media_type=kind, headers=_HEADERS)
        raise HTTPException(404)

    @routes.get("/")
    def page() -> Response:
        return asset("index.html")

    return routes
