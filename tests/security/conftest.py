import pytest
import trustme

from tests.security.guarded import ALICE, BOB, Guarded, issue, start
from tests.support.cluster import Tiers, eventually


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def inner(authority, tmp_path_factory):
    return issue(tmp_path_factory.mktemp("inner"), authority)


@pytest.fixture(scope="session")
def _guarded(tiny, inner, tmp_path_factory):
    logs = tmp_path_factory.mktemp("guarded")
    shared = {"tier_tls_dir": inner, "log_level": "debug"}
    with Tiers(logs) as tiers:
        encoder = start(tiers, "encoder", tiny, **shared)
        decoder = start(tiers, "decoder", tiny, encoder=encoder.address, **shared)
        yield Guarded(tiers, tiny, encoder, decoder, tmp_path_factory.mktemp("front"), **shared)
    for log in logs.iterdir():
        assert ALICE not in log.read_text() and BOB not in log.read_text()


@pytest.fixture
def guarded(_guarded):
    """Every guard at once: two keys, TLS in front, mutual TLS inside, and URLs from a list."""
    yield _guarded
    eventually(_guarded.holds_nothing, 20)
