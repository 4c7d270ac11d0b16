import pytest
import trustme

from tests.e2e.security.guarded import ALICE, BOB, SIGNATURE, Guarded, issue, start
from tests.e2e.security.origin import Origin
from tests.support.tiers.cluster import Tiers, eventually


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def tier_tls(authority, tmp_path_factory):
    return issue(tmp_path_factory.mktemp("tier_tls"), authority)


@pytest.fixture(scope="session")
def origin():
    """A web server that is in --allowed-media-domains."""
    with Origin() as serving:
        yield serving


@pytest.fixture(scope="session")
def unlisted():
    with Origin() as serving:
        yield serving
    assert serving.requests == []


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """The --allowed-local-media-path. Its parent folder also belongs to the tests."""
    (folder := tmp_path_factory.mktemp("disk") / "media").mkdir()
    return folder


@pytest.fixture(scope="module")
def _guarded(tiny, tier_tls, origin, media, tmp_path_factory):
    logs = tmp_path_factory.mktemp("guarded")
    shared = {"tier_tls_dir": tier_tls, "log_level": "debug"}
    with Tiers(logs) as tiers:
        encoder = start(tiers, "encoder", tiny, **shared)
        decoder = start(tiers, "decoder", tiny, encoder=encoder.address, **shared)
        yield Guarded(
            tiers,
            tiny,
            encoder,
            decoder,
            tmp_path_factory.mktemp("api"),
            allowed_media_domains=origin.address,
            allowed_local_media_path=media,
            max_url_mb=3,
            spool_dir=tmp_path_factory.mktemp("spool"),
            **shared,
        )
    for log in logs.iterdir():
        assert not any(secret in log.read_text() for secret in (ALICE, BOB, SIGNATURE))


@pytest.fixture
def guarded(_guarded):
    """A server with two API keys, TLS for clients, mutual TLS between tiers, and allowed URLs."""
    yield _guarded
    eventually(lambda: _guarded.holds_nothing() and not _guarded.spooled())
