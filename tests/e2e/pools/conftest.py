import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tiers.cluster import eventually
from tests.support.tiers.fleet import Fleet

_salts = itertools.count()


@pytest.fixture(scope="module")
def _pair(tiers, tiny, tmp_path_factory):
    fleet = Fleet(tiers, tiny, tmp_path_factory.mktemp("faults"), 2)
    yield fleet
    fleet.stop()


@pytest.fixture(scope="module")
def _lone(tiers, tiny, tmp_path_factory):
    short_drain = {"drain_timeout": 0.3}
    fleet = Fleet(
        tiers,
        tiny,
        tmp_path_factory.mktemp("faults"),
        1,
        has_manual_idle_timers=True,
        gateway={"replica_wait": 0.5, "max_inflight_mb": 8, **short_drain},
        encoder={"max_queued_tiles": 100, **short_drain},
        decoder={"max_queued_requests": 6, "max_queued_tokens": 5000, **short_drain},
    )
    yield fleet
    fleet.stop()


def _healed_afterwards(fleet):
    yield fleet
    fleet.heal()
    eventually(fleet.holds_nothing)


@pytest.fixture
def pair(_pair):
    """Two of each tier."""
    yield from _healed_afterwards(_pair)


@pytest.fixture
def lone(_lone):
    """One of each tier, with short queues and short timeouts."""
    yield from _healed_afterwards(_lone)


@pytest.fixture
def salt():
    """A cache_salt under which nothing is cached, so that every stage runs."""
    return f"unseen {next(_salts)}"


@pytest.fixture
def meanwhile():
    """Runs a call in a thread, and returns its future."""
    threads = ThreadPoolExecutor(64)
    yield threads.submit
    threads.shutdown(wait=False, cancel_futures=True)
