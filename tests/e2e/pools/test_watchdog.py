"""A tier with work and no progress says where it is stuck, and exits."""

import time
from contextlib import ExitStack

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.messages import image, scene, user
from tests.support.patience import OUTLASTS_A_STALL_S
from tests.support.tiers.cluster import PATIENCE_S, eventually, streamed_tokens
from tests.support.tiers.fleet import Fleet

QUESTION = {"max_tokens": 40, "ignore_eos": True, "detail": "low"}


@pytest.fixture(scope="module")
def _pair(tiers, tiny, tmp_path_factory):
    short_timeout = {"watchdog_timeout": 3}
    fleet = Fleet(tiers, tiny, tmp_path_factory.mktemp("faults"), 2, every=short_timeout)
    yield fleet
    fleet.stop()


@pytest.mark.parametrize(
    ("stage", "action", "where", "queues"),
    [
        ("decode", "wedge", "in _run", "1 running"),
        ("fetch", "wedge", "in _worker", "1 fetches waiting for the tower"),
        ("assemble", "wedge", "in decoder_input", "requests open"),
        ("decode", "hog", "in _run", "blocks held"),
    ],
    ids=["engine", "tower", "gateway's event loop", "holding the GIL"],
)
def test_a_stalled_tier_exits_with_its_stacks_and_queues_and_the_answer_comes_anyway(
    pair, client, salt, meanwhile, stage, action, where, queues
):
    logged = {tier: len(tier.log.read_text()) for tier in pair.all}
    pair.faults.arm(stage, action)
    with pair.client() as failing_over:
        with pair.faults.without_watchdog_exit():
            asking = meanwhile(failing_over.ask, "Hi", scene(112), cache_salt=salt, **QUESTION)
            stalled = pair.by_pid(pair.faults.wait_until_reached())
            if action == "wedge" and stalled.name != "gateway":
                check = HealthStub(stalled.channel).Check
                eventually(
                    lambda: check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
                )
        assert stalled.process.wait(PATIENCE_S) > 0
        assert asking.result(PATIENCE_S).choices == client.ask("Hi", scene(112), **QUESTION).choices
    report = stalled.log.read_text()[logged[stalled] :]
    assert where in report and queues in report and "in _reach" in report


def test_a_slow_step_a_slow_tower_and_the_wait_for_it_are_no_stall(pair, server, salt, meanwhile):
    """Each model has two layers, which together take a little longer than the watchdog timeout."""
    picture, words = user(image(scene(113), detail="low")), user("Tell a long story. " * 3)
    encoded = sum(pair.total("encoded_units"))
    pair.faults.slow_each_layer(1.7)
    with pair.supervised() as restarted:
        seeing = meanwhile(pair.servers[0].ask, picture, cache_salt=salt, max_tokens=1)
        reply = pair.servers[0].ask(words, cache_salt=salt, max_tokens=1)
        eventually(lambda: sum(pair.total("encoded_units")) > encoded)
        pair.faults.release()
        assert reply["timings"]["prefill_s"] > 3 and seeing.result()["timings"]["tower_s"] > 3
    assert not restarted


def test_requests_outlive_the_only_decoder_however_long_it_was_stalled(tiers, tiny, pair, server):
    """The decoder is stalled for longer than the gateway's --replica-wait."""
    wiring = {"encoder": pair.encoders[0].address, "prepare": pair.faults}
    only = tiers.start("decoder", tiny, watchdog_timeout=3, **wiring)
    replacement = tiers.start("decoder", tiny, host="127.0.0.2", port=only.flags["port"], **wiring)
    pair.faults.name("127.0.0.1")
    only.wait_until_listening()
    name = f"pool.test:{only.flags['port']}"
    gateway = tiers.gateway(
        pair.servers[0], decoder=name, replica_wait=OUTLASTS_A_STALL_S, **wiring
    )
    pair.faults.arm("decode", "wedge")
    replacement.wait_until_listening()
    with ExitStack() as stack:
        with pair.faults.without_watchdog_exit():
            chunks = stack.enter_context(gateway.stream(user("Hi"), max_tokens=60))
            eventually(lambda: "has stalled" in gateway.tiers[0].log.read_text())
            time.sleep(OUTLASTS_A_STALL_S)
        only.process.wait(PATIENCE_S)
        pair.faults.name("127.0.0.2")
        assert streamed_tokens(chunks) == server.ask(user("Hi"), max_tokens=60).tokens
    for tier in (only, replacement, gateway.tiers[0]):
        tier.stop()


def test_sigusr1_prints_the_same_and_does_not_harm_a_busy_tier(pair, server, meanwhile):
    message, fields = user(image(scene())), {"max_tokens": 600, "n": 4}
    asking, is_done = meanwhile(pair.servers[0].ask, message, **fields), False
    while not is_done:
        for tier in pair.all:
            assert f"{tier.process.pid}) has queues: " in tier.dump()
        is_done = asking.done()
    assert asking.result().tokens == server.ask(message, max_tokens=600).tokens
    assert all(tier.process.poll() is None for tier in pair.all)
