"""Finds a job's files, and the relative URLs by which the page reaches them."""

import os
from contextlib import suppress
from functools import lru_cache
from os.path import realpath
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tandem.batch.files import local, locations
from tandem.batch.files.locations import Location
from tandem.batch.files.url import Url, as_url
from tandem.batch.inputs.cells import Named
from tandem.batch.inputs.layouts import WEBDATASET
from tandem.export.entries import name_of
from tandem.export.stored_job import StoredJob
from tandem_core.errors import InvalidMedia


class Links:
    def __init__(self, job: StoredJob, page: Path) -> None:
        self.job = job
        self._folder = Path(realpath(job.results_file.parent))
        self._page_folder = os.path.dirname(realpath(page))  # noqa: PTH120
        self._folder_link = lru_cache(1024)(self._link_to_folder)
        self.missing, self.first_missing = 0, ""
        self.roots: list[Location] = [self._folder]
        if job.saved and (url := as_url(job.saved.media_root)):
            self.roots = [url]
        elif job.saved:
            # The output may have moved together with the files, or without them.
            roots = (self._folder / job.saved.relative_media_root, job.saved.media_root)
            paths = list(dict.fromkeys(Path(realpath(root)) for root in roots if root))
            self.roots = [*filter(locations.is_folder, paths)] or [paths[0]]

    def is_embedded(self, file: Named) -> bool:
        is_in_tar = self.job.saved is not None and self.job.saved.input_layout == WEBDATASET
        return is_in_tar or bool(file.sha256)

    def describe(self, file: Named) -> tuple[dict[str, Any], Path | None]:
        """Returns what the page knows of a file, and the file if it is on this machine."""
        described: dict[str, Any] = {"name": name_of(file)}
        path, url = file.path, as_url(file.path)
        if url and url.scheme == "file":
            path, url = str(local.path_of(url)), None
        if url or self.is_embedded(file) or (isinstance(self.roots[0], Url) and path[:1] != "/"):
            return described, None
        roots = [root if isinstance(root, Path) else self._folder for root in self.roots]
        for root in roots:
            with suppress(InvalidMedia):
                found = local.find(root, path).path
                return described | {"link": self.link(found)}, found
        self.missing += 1
        self.first_missing = self.first_missing or described["name"]
        # The page may be opened on a machine that has the file.
        expected = roots[0] / path.strip().replace("\\", "/")
        return described | {"link": self.link(expected), "isMissing": True}, None

    def find_input(self, name: str) -> Location:
        """`name` may be a pattern."""
        places = [root / name for root in self.roots if isinstance(root, Path)] or [Path(name)]
        return as_url(name) or next(filter(os.path.exists, places), places[0])

    def beside_output(self, path: object) -> Path | None:
        return self._folder / path if isinstance(path, str) and path else None

    def link(self, path: Path) -> str:
        """It starts with a dot, so no name can make it a URL with a scheme or a host."""
        folder, name = os.path.split(path)
        return f"./{self._folder_link(folder)}{_quote(name)}"

    def _link_to_folder(self, folder: str) -> str:
        # A browser resolves `..` without looking for symbolic links.
        if os.pardir in Path(folder).parts and "\0" not in folder:
            folder = realpath(folder)
        relative = os.path.relpath(folder, self._page_folder)
        return "" if relative == os.curdir else f"{_quote(relative)}/"


def _quote(path: str) -> str:
    try:
        return quote(os.fsencode(path))
    except UnicodeEncodeError:  # No file has such a name.
        return quote(path, errors="replace")
