"""The chat page's files, and the route that renders its Markdown."""

from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.responses import JSONResponse

from tandem_gateway.api.http.markdown import blocks_of
from tandem_gateway.inputs import threads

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
_MAX_MARKDOWN_BYTES = 64 << 10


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

    @routes.post("/page/markdown")
    async def render(request: Request) -> Response:
        # Any web page can make a browser post text/plain, but not this type.
        if request.headers.get("content-type") != "text/markdown":
            raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send text/markdown.")
        body = b""
        async for data in request.stream():
            if len(body := body + data) > _MAX_MARKDOWN_BYTES:
                message = f"The text is over the limit of {_MAX_MARKDOWN_BYTES:,} bytes."
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        text = body.decode(errors="replace")
        estimate_s = len(text) * threads.VALUE_S  # Each character can be a token.
        return JSONResponse(await threads.run(request.auth.id, estimate_s, lambda: blocks_of(text)))

    return routes
