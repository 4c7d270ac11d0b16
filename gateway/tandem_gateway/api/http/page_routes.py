"""The chat page's files."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

_FOLDER = Path(__file__).parent.parent / "page"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # If a bug let a model's text be parsed as HTML, it still could not run or load anything.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "media-src 'self' blob:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    # A request's path is only a key in this table, so it cannot reach any other file.
    files = {file.relative_to(_FOLDER).as_posix(): file for file in _FOLDER.rglob("*")}

    @routes.get("/page/{name:path}")
    def asset(name: str) -> Response:
        file = files.get(name)
        if file is None or file.suffix not in _TYPES:
            raise HTTPException(404)
        return Response(file.read_bytes(), media_type=_TYPES[file.suffix], headers=_HEADERS)

    @routes.get("/")
    def page() -> Response:
        return asset("index.html")

    return routes
