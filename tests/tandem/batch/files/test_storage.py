"""Downloads within the disk's limit, and who is blamed for a fault."""

import json
import logging
import traceback
from contextlib import ExitStack, closing
from dataclasses import dataclass

import fsspec
import pytest

from tandem.batch.errors import BatchError, BatchStopped
from tandem.batch.files import locations
from tandem.batch.files.storage import Storage
from tandem.batch.files.stores import base, gcs
from tandem.batch.files.types import Embedded, Stat
from tandem_core.errors import InvalidMedia
from tests.support.patience import PATIENCE_S, eventually
from tests.support.servers.stores import WebServer


@pytest.fixture
def storage(tmp_path):
    with ExitStack() as stack:
        yield lambda **given: stack.enter_context(closing(Storage(tmp_path, **given)))


def read(storage, *refs):
    lease = storage.lease(refs)
    try:
        return [file.path.read_bytes() for file in lease.files()]
    finally:
        lease.release()


def bytes_in(scratch):
    return sum(file.stat().st_size for file in scratch.glob("*/*"))


@pytest.mark.parametrize("has_lengths", [True, False])
def test_downloads_keep_to_the_limit_and_a_larger_one_runs_alone(storage, scratch, has_lengths):
    sizes = [400, 400, 400, 5000, 400, 0, 400, 400, 400]
    files = {f"{n}.png": bytes([n]) * size for n, size in enumerate(sizes)}
    rows = [[name] for name in files] + [["0.png", "1.png"], ["2.png", "3.png"]]
    with WebServer(files, has_lengths=has_lengths) as web:
        store = storage(prefetch_gb=1e-6)
        leases = {store.lease([f"{web.url}/{name}" for name in row]): row for row in rows}
        while leases:
            lease = eventually(lambda: next((each for each in leases if each.is_ready), None))
            expected = [files[name] for name in leases.pop(lease)]
            paths = [file.path for file in lease.files()]
            assert [path.read_bytes() for path in paths] == expected
            if (size := sum(map(len, expected))) > 1000:
                assert bytes_in(scratch) == size
                assert not store.has_room
            ready = [file for each in leases if each.is_ready for file in each.files()]
            assert not size or size + sum(file.stat.size for file in ready) <= max(1000, size)
            lease.release()
            eventually(lambda paths=paths: not any(path.exists() for path in paths))
    assert store.has_room
    store.close()
    assert not list(scratch.iterdir())


def test_embedded_files_are_read_in_the_order_of_their_leases(storage):
    order = []

    @dataclass
    class Cell(Embedded):
        name: str
        stat = Stat(400, "", None)

        def read(self):
            order.append(self.name)
            return self.name.encode().ljust(400)

    store, names = storage(prefetch_gb=1e-6), [f"../{n}.h264" for n in range(9)]
    for name, lease in [(name, store.lease([Cell(name)])) for name in names]:
        [file] = lease.files()
        assert (file.name, file.path.suffix) == (name, ".h264")
        assert file.path.read_text().strip() == name
        lease.release()
    assert order == names


@pytest.mark.parametrize("fault", [500, 503, 429, "cut", "stall"])
def test_a_passing_fault_is_tried_again(storage, web, fault, monkeypatch):
    if fault == "stall":
        monkeypatch.setattr(base, "STALL_TIMEOUT_S", 0.2)
    web.script = lambda path, _: fault if web.requests[path] <= 2 else None
    assert read(storage(outage_timeout=PATIENCE_S), f"{web.url}/0.png") == [web.files["0.png"]]


@pytest.mark.parametrize("fault", [400, 401, 403, 404, 500, "cut"])
def test_one_bad_object_fails_its_row_but_a_bad_store_stops_the_job(storage, web, fault, caplog):
    caplog.set_level(logging.DEBUG)
    store, url = storage(), web.url.replace("//", "//ann:hunter2@") + "/{}.png?sig=hunter2"
    read(store, url.format(0))
    web.script = lambda path, _: fault if path == "1.png" else None
    with pytest.raises(InvalidMedia, match=f"{web.url}/1.png") as of_row:
        read(store, url.format(1))
    web.script = lambda *_: fault
    with pytest.raises((BatchError, InvalidMedia)) as of_store:
        read(store, url.format(2))
    expected = {400: InvalidMedia, 404: InvalidMedia, 401: BatchError, 403: BatchError}
    assert of_store.type is expected.get(fault, BatchStopped)
    for raised in (of_row, of_store):
        assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "simplecache::{}/0.png",
        "zip://0.png::{}/0.zip",
        "memory://0.png",
        "s3://key:hunter2@bucket/0.png",
        "http://",
        "http://[/0.png",
    ],
)
def test_a_row_cannot_choose_another_protocol_or_stop_the_job_with_a_bad_url(storage, web, url):
    with pytest.raises(InvalidMedia, match="URL") as raised:
        read(storage(), url.format(web.url))
    assert "hunter2" not in str(raised.value)
    assert not web.requests


def test_a_signature_is_sent_as_it_is_and_a_space_is_encoded(storage):
    with WebServer({"a é.png": b"a"}) as web:
        web.script = lambda _, query: None if query == "sig=a%2Fb%3d~%7E" else 403
        assert read(storage(), f"{web.url}/a é.png?sig=a%2Fb%3d~%7E") == [b"a"]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_an_input_can_seek_whether_or_not_its_server_has_ranges(has_ranges):
    data = bytes(range(251)) * 9000
    with WebServer({"in": data, "empty": b""}, has_ranges=has_ranges) as web:
        with locations.open_binary(locations.parse(f"{web.url}/in")) as file:
            file.seek(-5, 2)
            assert file.read() == data[-5:]
            file.seek(0)
            assert file.read(7) + file.read() == data
        with locations.open_binary(locations.parse(f"{web.url}/empty")) as file:
            assert file.read() == b""


def test_neighbouring_parts_of_an_input_share_a_download():
    with WebServer({"in": bytes(range(100))}) as web:
        for offset in range(10):
            with locations.open_binary(locations.parse(f"{web.url}/in")) as file:
                file.seek(offset)
                assert file.read(1) == bytes([offset])
        assert web.requests["in"] == 10 + 1  # Each opening checks the version.


def test_an_input_that_is_replaced_while_it_is_read_is_refused(web):
    with locations.open_binary(locations.parse(f"{web.url}/0.png")) as file:
        web.files["0.png"] = web.files["1.png"]
        with pytest.raises(BatchError, match="changed while it was read"):
            file.read()


def test_google_cloud_storage_is_listed_and_read_through_its_json_api(storage, monkeypatch):
    """The server is a mock."""

    def api(path, query):
        if path.endswith("/o"):
            is_last = "pageToken=next" in query
            page = {"items": [{"name": f"set/{'ab'[is_last]}.png"}]}
            return json.dumps(page if is_last else page | {"nextPageToken": "next"}).encode()
        if not path.endswith("/o/set/a.png"):
            return 403 if path.endswith("private.png") else 404
        if "alt=media" in query:
            return b"0123456789" if "generation=7" in query else 404
        return b'{"size": "10", "generation": "7", "updated": "2025-01-01T00:00:00.000Z"}'

    with WebServer({}) as web:
        web.script = api
        settings = {"token": "anon", "endpoint_url": web.url, "project": "test"}
        monkeypatch.setitem(fsspec.config.conf, "gs", settings)
        monkeypatch.setattr(gcs, "_BLOCK_BYTES", 4)
        store = storage()
        assert list(locations.walk(locations.parse("gs://b/set"))) == ["a.png", "b.png"]
        assert read(store, "gs://b/set/a.png") == [b"0123456789"]
        assert store.stat("gs://b/set/a.png") == Stat(10, "7", 1735689600)
        for name, cause in (("gone", "does not exist"), ("private", "403")):
            with pytest.raises(InvalidMedia, match=cause):
                read(store, f"gs://b/{name}.png")
