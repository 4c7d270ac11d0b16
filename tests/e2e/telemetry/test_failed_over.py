"""A request that loses a replica still has one trace. These tiers export over gRPC."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.messages import clip, user, video
from tests.support.metrics import value_of
from tests.support.servers.collector import Collector
from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.support.tiers.fleet import Fleet, kill

pytestmark = pytest.mark.slow

QUESTION = user(video(clip(seed=930), num_frames=4), "What happens?")


@pytest.fixture(scope="module")
def collector():
    with Collector("grpc") as running:
        yield running


@pytest.fixture(scope="module")
def _pair(tiers, tiny, collector, tmp_path_factory):
    flags = {"decoder": {"max_queued_requests": 1}}
    folder = tmp_path_factory.mktemp("faults")
    fleet = Fleet(tiers, tiny, folder, 2, environment=collector.environment, **flags)
    yield fleet
    fleet.stop()


@pytest.fixture
def pair(_pair):
    _pair.heal()
    return _pair


def ask_and_kill(pair, collector, caller, salt, stage, *exported_first):
    """Returns the replica that was killed in that stage, and the answer."""
    pair.faults.arm(stage)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(
            caller.post, pair.servers[0], QUESTION, cache_salt=salt, max_tokens=60
        )
        victim = pair.by_pid(pair.faults.wait_until_reached())
        collector.trace(caller.trace_id, *exported_first)
        kill(victim)
        pair.faults.release()
        return victim, asking.result(PATIENCE_S).raise_for_status().json()


def address_of(span):
    return f"{span.attributes['server.address']}:{span.attributes['server.port']}"


def test_both_decoders_are_in_the_trace_each_under_its_own_try(pair, collector, caller, salt):
    victim, reply = ask_and_kill(pair, collector, caller, salt, "decode", "decoder:prefill")
    trace = collector.trace(
        caller.trace_id, "gateway:chat", "decoder:decode", *["encoder:encode"] * 2
    )

    root, (lost, second) = trace["gateway:chat"], trace.all("gateway:generate")
    assert [span for span in trace.spans if not trace.parent_of(span)] == [root]
    assert root.parent == caller.span_id and lost.parent == second.parent == root.id
    assert (address_of(lost), lost.attributes["error.type"]) == (victim.address, "unavailable")
    assert address_of(second) != victim.address and not second.has_failed and not root.has_failed
    assert second.attributes["tandem.resumed_tokens"] > 0
    for attempt, stages in ((lost, {"prefill"}), (second, {"prefill", "decode"})):
        children = trace.children_of(attempt)
        assert {span.name for span in children} == {"queue", "fetch", *stages}
        pids = {span.resource["process.pid"] for span in children}
        assert len(pids) == 1 and (victim.process.pid in pids) == (attempt is lost)
    assert [trace.parent_of(s) for s in trace.all("encoder:encode")] == trace.all("decoder:fetch")
    assert root.events == [("failover", {"tandem.tier": "decoder", "error.type": "unavailable"})]
    assert (
        root.attributes["gen_ai.usage.output_tokens"] == reply["usage"]["completion_tokens"] == 60
    )
    assert caller.line(pair.servers[0])["failovers"] == 1
    assert value_of(pair.gateways[0], "tandem_gateway_failovers_total", tier="decoder") == 1


def test_a_lost_encoder_shows_as_a_failed_fetch_and_a_second_plan(pair, collector, caller, salt):
    victim, _ = ask_and_kill(pair, collector, caller, salt, "fetch", "encoder:layout")
    labels = "gateway:chat", "decoder:decode", "encoder:encode", *["decoder:fetch"] * 2
    trace = collector.trace(caller.trace_id, *labels)

    root, (failed, fetched) = trace["gateway:chat"], trace.all("decoder:fetch")
    assert [span for span in trace.spans if not trace.parent_of(span)] == [root]
    # Between them it may try the dead one again, if no probe has found it gone yet.
    first, *between, last = trace.all("gateway:plan")
    assert address_of(first) == victim.address != address_of(last)
    assert all(span.has_failed for span in between)
    assert [trace.parent_of(span) for span in trace.all("encoder:layout")] == [first, last]
    assert [trace.parent_of(failed), trace.parent_of(fetched)] == trace.all("gateway:generate")
    assert failed.has_failed and trace.parent_of(trace["encoder:encode"]) is fetched
    events = [(name, about["tandem.tier"]) for name, about in root.events]
    assert events == [("failover", "encoder")] * (1 + len(between))


def test_a_full_decoder_that_is_passed_over_shows_as_a_retry(pair, collector, caller, salt):
    server, question = pair.servers[0], user("A prefix that draws it to one decoder. " * 20)
    server.ask(question, cache_salt=salt)
    pair.faults.arm("prefill")
    with ThreadPoolExecutor() as threads:
        threads.submit(server.ask, question, cache_salt=salt)
        full = pair.by_pid(pair.faults.wait_until_reached())
        assert caller.post(server, question, cache_salt=salt).is_success
        pair.faults.release()
    trace = collector.trace(caller.trace_id, "gateway:chat")

    refused, answered = trace.all("gateway:generate")
    assert address_of(refused) == full.address != address_of(answered)
    about = {"tandem.tier": "decoder", "error.type": "overloaded"}
    assert trace["gateway:chat"].events == [("retry", about)]
    assert (caller.line(server)["retries"], caller.line(server)["failovers"]) == (1, 0)
    assert value_of(pair.gateways[0], "tandem_gateway_retries_total", tier="decoder") == 1


def test_a_wait_for_a_tier_with_no_replica_has_a_span(pair, collector, caller, salt):
    for encoder in pair.encoders:
        kill(encoder)
    eventually(lambda: value_of(pair.gateways[0], "tandem_gateway_replicas", tier="encoder") == 0)
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(caller.post, pair.servers[0], QUESTION, cache_salt=salt)
        collector.trace(caller.trace_id, "gateway:prepare")
        pair.heal()
        assert asking.result(PATIENCE_S).is_success
    trace = collector.trace(caller.trace_id, "gateway:chat")

    assert trace["gateway:wait for encoder"].end <= trace.all("gateway:plan")[0].start
