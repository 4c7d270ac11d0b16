"""Writes the page's markup, its scripts and its data into one file."""

import gzip
import json
import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import Any, BinaryIO

_STATIC = files("tandem.export.page") / "static"
# Each comes after those that it imports. They share one scope in the page.
_MODULES = (
    *("dom", "format", "store", "search", "pager", "entry"),
    *("player", "tracks", "source", "timeline", "gallery", "app"),
)
_IMPORT_OR_EXPORT = re.compile(r"^(import [^;]*;\n|export )", re.MULTILINE)
# 'self' and file: are for the job's own files, which the page names by relative paths.
_POLICY = (
    "default-src 'none'; script-src '{script}'; style-src '{style}'; "
    "img-src data: blob: 'self' file:; media-src blob: 'self' file:; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)
CHUNK_ITEMS = 500


class Document:
    def __init__(self, file: BinaryIO, *, is_compressed: bool) -> None:
        self._file, self._is_compressed = file, is_compressed
        modules = (_read(f"{name}.js") for name in _MODULES)
        self._script = "".join(_IMPORT_OR_EXPORT.sub("", module) for module in modules)
        style = _read("style.css")
        policy = _POLICY.format(script=_hash(self._script), style=_hash(style))
        markup = _read("index.html").replace("{policy}", policy)
        markup = markup.replace("<style></style>", f"<style>{style}</style>")
        file.write(markup.partition("</body>")[0].encode())

    def add_data(self, name: str, value: object) -> None:
        data = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
        encoded = data.encode(errors="backslashreplace")  # A lone surrogate becomes a JSON escape.
        if self._is_compressed:
            self._add(name, "application/gzip", b64encode(gzip.compress(encoded, 6, mtime=0)))
        else:  # Without a "<", no text can end the element.
            self._add(name, "application/json", encoded.replace(b"<", rb"\u003c"))

    def add_jpeg(self, name: str, jpeg: bytes) -> None:
        self._add(name, "image/jpeg", b64encode(jpeg))

    def finish(self) -> None:
        self._file.write(f'<script type="module">{self._script}</script></body></html>\n'.encode())

    def _add(self, name: str, media_type: str, data: bytes) -> None:
        self._file.write(f'<script id="{name}" type="{media_type}">'.encode())
        self._file.write(data + b"</script>\n")


class Chunks:
    """A long list, in parts. Neither the exporter nor the page has to hold all of it."""

    def __init__(self, document: Document, name: str) -> None:
        self._document, self._name = document, name
        self._items: list[dict[str, Any]] = []
        self.count = 0

    def add(self, item: dict[str, Any]) -> dict[str, Any]:
        """Returns the stored item, which may be changed until the next one is added."""
        if len(self._items) == CHUNK_ITEMS:
            self.flush()
        self._items.append({key: value for key, value in item.items() if value or value == 0})
        self.count += 1
        return self._items[-1]

    def flush(self) -> None:
        if self._items:
            self._document.add_data(f"{self._name}-{(self.count - 1) // CHUNK_ITEMS}", self._items)
        self._items = []


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
