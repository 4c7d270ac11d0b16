import tempfile

import pytest

from tandem.batch.files import remote
from tandem.batch.files.stores import base
from tests.support.servers.stores import SeaweedFs, WebServer


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    """The job's temporary folder. Each test also gets new clients and short pauses."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(base, "FIRST_PAUSE_S", 0.005)
    yield folder
    remote.forget_clients()


@pytest.fixture(scope="session")
def _seaweed(tmp_path_factory):
    with SeaweedFs(tmp_path_factory.mktemp("seaweed")) as store:
        yield store


@pytest.fixture
def s3(_seaweed, monkeypatch):
    for name, value in _seaweed.environment.items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    return _seaweed


@pytest.fixture
def web(folder):
    with WebServer({file.name: file.read_bytes() for file in folder.iterdir()}) as server:
        yield server
