"""A frozen replica is noticed by its silence. These tests mostly wait for --replica-timeout."""

import signal

import pytest

from tandem_core.rpc import channels
from tests.e2e.pools.test_failover import QUESTION, SAMPLED, check_a_large_upload_survives
from tests.e2e.pools.test_last_replica import check_the_error_names_the_tier
from tests.support.patience import OUTLASTS_A_STALL_S
from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.support.tiers.fleet import Fleet, kill

NOTICES_FREEZES = {"replica_timeout": OUTLASTS_A_STALL_S}


@pytest.fixture(scope="module")
def _pair(tiers, tiny, tmp_path_factory):
    fleet = Fleet(tiers, tiny, tmp_path_factory.mktemp("faults"), 2, every=NOTICES_FREEZES)
    yield fleet
    fleet.stop()


@pytest.fixture(scope="module")
def _lone(tiers, tiny, tmp_path_factory):
    flags = {"every": NOTICES_FREEZES, "gateway": {"replica_wait": 0.5}}
    fleet = Fleet(tiers, tiny, tmp_path_factory.mktemp("faults"), 1, **flags)
    yield fleet
    fleet.stop()


@pytest.fixture
def expected(client):
    return client.ask(*QUESTION, **SAMPLED).choices


@pytest.mark.parametrize(
    ("name", "stage"), [("gateway", "fetch"), ("encoder", "fetch"), ("decoder", "decode")]
)
def test_sigstop(pair, expected, salt, meanwhile, monkeypatch, name, stage):
    monkeypatch.setattr(channels, "CLIENT_KEEPALIVE_S", OUTLASTS_A_STALL_S)
    pair.faults.arm(stage)
    with pair.client() as client:
        asking = meanwhile(client.ask, *QUESTION, cache_salt=salt, **SAMPLED)
        pair.faults.wait_until_reached()
        (frozen := pair.busy(name, client)).process.send_signal(signal.SIGSTOP)
        try:
            pair.faults.release()
            assert asking.result(PATIENCE_S).choices == expected
            others = [tier for tier in (*pair.encoders, *pair.decoders) if tier is not frozen]
            eventually(lambda: all(tier.holds_nothing() for tier in others))
        finally:
            kill(frozen)


def test_a_request_is_not_blamed_when_two_replicas_freeze_under_it(pair, expected, salt, meanwhile):
    pair.faults.arm("fetch")
    with pair.client() as client:
        asking = meanwhile(client.ask, *QUESTION, cache_salt=salt, **SAMPLED)
        (first := pair.by_pid(pair.faults.wait_until_reached())).process.send_signal(signal.SIGSTOP)
        pair.faults.release()
        pair.faults.arm("fetch")
        (second := pair.by_pid(pair.faults.wait_until_reached())).process.send_signal(
            signal.SIGSTOP
        )
        kill(first)
        first.start()
        pair.faults.release()
        try:
            assert asking.result(PATIENCE_S).choices == expected
        finally:
            kill(second)


def test_an_encoder_freezes_halfway_through_a_large_upload(pair, client, meanwhile):
    check_a_large_upload_survives(pair, client, meanwhile, signal.SIGSTOP)


@pytest.mark.parametrize(("name", "stage"), [("encoder", "fetch"), ("decoder", "decode")])
def test_the_error_names_the_last_replica_if_it_is_frozen(lone, salt, meanwhile, name, stage):
    check_the_error_names_the_tier(lone, salt, meanwhile, name, stage, signal.SIGSTOP)
