import secrets

import pytest

from tests.e2e.telemetry.callers import Caller
from tests.support.servers.collector import Collector
from tests.support.tiers.cluster import eventually
from tests.support.tiers.fleet import Fleet
from tests.support.tiers.ports import free_ports


@pytest.fixture(scope="module")
def collector():
    with Collector("http/protobuf") as running:
        yield running


@pytest.fixture(scope="module")
def _traced(tiers, tiny, collector, tmp_path_factory):
    ports = free_ports(2)
    small = {"max_model_len": 400, "kv_cache_gb": 0.00011, "max_queued_requests": 4}
    fleet = Fleet(
        tiers,
        tiny,
        tmp_path_factory.mktemp("faults"),
        1,
        environment=collector.environment,
        encoder={"metrics_port": ports[0]},
        decoder={"metrics_port": ports[1], **small},
    )
    yield fleet
    fleet.stop()


@pytest.fixture
def fleet(_traced):
    """One of each tier, exporting spans and metrics, with a KV cache of one short context."""
    yield _traced
    _traced.heal()
    eventually(_traced.holds_nothing)


@pytest.fixture
def traced(fleet):
    return fleet.servers[0]


@pytest.fixture
def caller():
    return Caller()


@pytest.fixture
def salt():
    """A cache_salt under which nothing is cached, so that every stage runs."""
    return secrets.token_hex(8)
