"""A tier with work and no progress says where it is stuck, and exits."""

import signal

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.support.cluster import PATIENCE_S, eventually
from tests.support.messages import image, scene, user

QUESTION = {"max_tokens": 40, "ignore_eos": True, "detail": "low"}


@pytest.mark.parametrize(
    ("stage", "action", "where", "queues"),
    [
        ("decode", "wedge", "in _compute", "1 running"),
        ("fetch", "wedge", "in _worker", "1 fetches waiting for the tower"),
        ("assemble", "wedge", "in assemble", "requests open"),
        ("decode", "hog", "in _compute", "blocks held"),
    ],
    ids=["engine", "tower", "gateway's event loop", "holding the GIL"],
)
def test_a_stalled_tier_exits_with_its_stacks_and_queues_and_the_answer_comes_anyway(
    pair, client, salt, meanwhile, stage, action, where, queues
):
    logged = {tier: len(tier.log.read_text()) for tier in pair.all}
    pair.faults.arm(stage, action)
    with pair.client() as failing_over:
        asking = meanwhile(failing_over.ask, "Hi", scene(112), cache_salt=salt, **QUESTION)
        stalled = pair.by_pid(pair.faults.struck())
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
    """Both layers of each together take longer than the watchdog's timeout."""
    picture, words = user(image(scene(113), detail="low")), user("Tell a long story. " * 3)
    pair.faults.slow_each_layer(1.8)
    with pair.supervised() as restarted:
        seeing = meanwhile(pair.servers[0].ask, picture, cache_salt=salt, max_tokens=1)
        reply = pair.servers[0].ask(words, cache_salt=salt, max_tokens=1)
        pair.faults.release()
        assert reply["timings"]["prefill_s"] > 3 and seeing.result()["timings"]["tower_s"] > 3
    assert not restarted


def test_sigusr1_prints_the_same_and_harms_nothing(pair):
    for tier in pair.all:
        before = len(tier.log.read_text())
        tier.process.send_signal(signal.SIGUSR1)
        eventually(lambda: "in main" in tier.log.read_text()[before:])  # noqa: B023
        assert "in queues: " in tier.log.read_text()[before:]
    assert len(pair.servers[0].ask(user(image(scene()))).tokens) == 24
