"""Chooses the lines that get a thumbnail, and makes the thumbnails."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from tandem.batch.errors import BatchError
from tandem.batch.files import locations
from tandem.batch.files.retries import Unknown
from tandem.batch.files.storage import Storage
from tandem.batch.files.types import Embedded, FileRef
from tandem.batch.files.url import as_url
from tandem.batch.inputs.cells import Named
from tandem.batch.inputs.layouts import open_source
from tandem.batch.still.reader import NoPicture, PictureReader
from tandem.export.entries import name_of
from tandem.export.page.links import Links
from tandem_core.errors import TandemError

_SIDE = 256
_TIMEOUT_S = 30
_MAX_PROCESSES = 4
_MAX_STORED_BYTES = 64 << 10
_MAX_DOWNLOAD_GB = 2


class Wanted(NamedTuple):
    name: str  # Of the page's element.
    file: Named
    path: Path | None  # Set if the file is on this machine.
    at_s: float
    is_stored: bool = False  # Whether the path is a thumbnail that `tandem watch` made.


class Sample:
    """Takes items evenly from a stream of unknown length, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self._limit, self._stride = limit, 1
        self._items: list[Wanted] = []
        self.count = 0

    def add(self, item: Wanted) -> None:
        if self.count % self._stride == 0:
            self._items.append(item)
            if len(self._items) > 8 * self._limit + 1:
                self._items, self._stride = self._items[::2], 2 * self._stride
        self.count += 1

    def take(self, count: int) -> list[Wanted]:
        count = min(count, len(self._items))
        return [self._items[index * len(self._items) // count] for index in range(count)]


class ThumbnailMaker:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._processes = min(_MAX_PROCESSES, os.cpu_count() or 1)
        self._reader = PictureReader(self._processes, _TIMEOUT_S)
        self._storage = Storage(links.roots[0])
        self._downloaded = 0
        self._failed_hosts: dict[str, str] = {}
        self.failures: list[str] = []

    def make(self, wanted: Sequence[Wanted]) -> Iterator[tuple[str, bytes]]:
        """Yields the name and the JPEG of each thumbnail that could be made."""
        elsewhere: defaultdict[Named, list[Wanted]] = defaultdict(list)
        for each in wanted:
            if each.path is None:
                elsewhere[each.file].append(each)
        embedded = {f: elsewhere.pop(f) for f in list(elsewhere) if self._links.is_embedded(f)}
        with ExitStack() as stack:
            pool = ThreadPoolExecutor(self._processes)
            stack.callback(pool.shutdown, cancel_futures=True)
            stack.enter_context(closing(self._storage))
            stack.enter_context(self._reader)
            made = chain(
                pool.map(self._from_disk, (each for each in wanted if each.path)),
                pool.map(self._from_store, elsewhere.values()),
                self._from_input(embedded),
            )
            jpegs = chain.from_iterable(made)
            yield from tqdm(jpegs, "Thumbnails", len(wanted), leave=False, disable=None, delay=2)

    def _from_disk(self, wanted: Wanted) -> list[tuple[str, bytes]]:
        assert wanted.path
        try:
            if wanted.is_stored and (jpeg := _small_jpeg(wanted.path)):
                return [(wanted.name, jpeg)]
            return [(wanted.name, self._reader.thumbnail(wanted.path, wanted.at_s, _SIDE))]
        except (NoPicture, OSError) as error:
            return self._fail([wanted], f"{name_of(wanted.file)}: {error}")

    def _from_store(self, wanted: list[Wanted]) -> list[tuple[str, bytes]]:
        path = wanted[0].file.path
        host = url.host if (url := as_url(path)) else ""
        if host in self._failed_hosts:  # Every further file would wait for the same failure.
            return self._fail(wanted, self._failed_hosts[host])
        try:
            size = self._storage.stat(path).size
            if self._downloaded + size > _MAX_DOWNLOAD_GB * 1e9:
                return self._fail(wanted, f"An export downloads at most {_MAX_DOWNLOAD_GB} GB.")
            self._downloaded += size
            return self._from_copy(path, wanted)
        except (BatchError, Unknown) as error:
            self._failed_hosts[host] = str(error)
            return self._fail(wanted, str(error))
        except TandemError as error:
            return self._fail(wanted, str(error))

    def _from_input(self, files: dict[Named, list[Wanted]]) -> Iterator[list[tuple[str, bytes]]]:
        """Reads the job's tars or Parquet files again, until it has found these files."""
        left: defaultdict[str, list[Wanted]] = defaultdict(list)
        for file, wanted in files.items():
            left[file.sha256 or file.path] += wanted
        problem = "The file is not in the job's input any more."
        try:
            for key, inside in self._embedded_files() if left else ():
                if key in left:
                    yield self._from_copy(inside, left[key])
                    del left[key]
                    if not left:
                        break
        except (BatchError, TandemError) as error:
            problem = str(error)
        self._fail(list(chain.from_iterable(left.values())), problem)

    def _embedded_files(self) -> Iterator[tuple[str, Embedded]]:
        saved = self._links.job.saved
        if saved is None or saved.input is None:
            raise BatchError("The files are inside the job's input, whose name is not known.")
        source = self._links.find_input(saved.input)
        for record in open_source(source, saved.settings["column"], saved.input_layout).records:
            yield from (record.embedded or {}).items()

    def _from_copy(self, file: FileRef, wanted: list[Wanted]) -> list[tuple[str, bytes]]:
        lease = self._storage.lease([file])
        try:
            [copy] = lease.files()
            return [jpeg for w in wanted for jpeg in self._from_disk(w._replace(path=copy.path))]
        finally:
            lease.release()

    def _fail(self, wanted: list[Wanted], reason: str) -> list[tuple[str, bytes]]:
        self.failures += [reason] * len(wanted)
        return []


def _small_jpeg(path: Path) -> bytes | None:
    if not locations.is_file(path):
        raise NoPicture("Its thumbnail does not exist.")
    with path.open("rb") as file:
        data = file.read(_MAX_STORED_BYTES + 1)
    return data if data.startswith(b"\xff\xd8\xff") and len(data) <= _MAX_STORED_BYTES else None
