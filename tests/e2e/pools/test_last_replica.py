"""With no other replica, a request waits for one, and then ends with the reason."""

import json
import signal
import subprocess
from contextlib import ExitStack

import httpx
import pytest

import tandem
from tests.support.messages import image, scene, user
from tests.support.tiers.balancer import Balancer
from tests.support.tiers.cluster import (
    PATIENCE_S,
    PLAIN_HTTP,
    eventually,
    over_http,
    streamed_tokens,
)
from tests.support.tiers.cues import holding
from tests.support.tiers.fleet import kill

MESSAGE = user(image(scene(114)))


@pytest.mark.parametrize(
    ("name", "stage"),
    [("encoder", "plan"), ("decoder", "prefill"), ("gateway", "fetch"), ("gateway", "decode")],
)
def test_the_error_names_the_dead_tier_and_nothing_stays_held(lone, salt, meanwhile, name, stage):
    check_the_error_names_the_tier(lone, salt, meanwhile, name, stage, signal.SIGKILL)


def check_the_error_names_the_tier(lone, salt, meanwhile, name, stage, stop_signal):
    lone.faults.arm(stage)
    with lone.client() as client:
        asking = meanwhile(client.ask, "Hi", scene(114), cache_salt=salt, ignore_eos=True)
        lone.faults.wait_until_reached()
        (lost := lone.busy(name, client)).process.send_signal(stop_signal)
        try:
            lone.faults.release()
            with pytest.raises(tandem.Unavailable, match=f"The {name} at {lost.address}"):
                asking.result(PATIENCE_S)
        finally:
            kill(lost)
    eventually(lone.holds_nothing)


def test_without_a_decoder_a_stream_ends_in_an_error_and_new_requests_get_503(lone):
    [server] = lone.servers
    with (
        holding() as held,
        server.stream(user("Hi"), cache_salt=held) as chunks,
        lone.client() as client,
    ):
        kill(lone.decoders[0])
        with pytest.raises(tandem.Unavailable, match="No decoder can serve"):
            client.ask("Hi")
        assert list(chunks)[-1]["error"]["code"] == "unavailable"
    refused = server.post(user("Hi"))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert [server.http.get(route).status_code for route in ("/health", "/ready")] == [200, 503]


def test_a_caller_learns_why_before_its_deadline_ends_the_wait(tiers, lone):
    gateway = tiers.gateway(lone.servers[0], replica_wait=3600, prepare=_widen_deadline_margin)
    kill(lone.decoders[0])
    with (
        tandem.Client(gateway.tiers[0].address) as client,
        pytest.raises(tandem.Unavailable, match="No decoder can serve"),
    ):
        client.ask("Hi", timeout=PATIENCE_S)
    gateway.tiers[0].stop()


def _widen_deadline_margin():
    """A busy machine can delay a gateway for longer than its usual margin."""
    from tandem_gateway.dispatch import replicas

    assert replicas._DEADLINE_MARGIN_S > 0
    replicas._DEADLINE_MARGIN_S = PATIENCE_S - 1


def test_text_is_answered_without_an_encoder(lone):
    kill(lone.encoders[0])
    assert len(lone.servers[0].ask(user("Hi")).tokens) == 24


def test_an_answer_waits_for_the_only_decoders_to_come_back(pair, server, salt):
    pair.faults.arm("decode")
    with pair.servers[0].stream(MESSAGE, max_tokens=60, cache_salt=salt) as chunks:
        pair.faults.wait_until_reached()
        for decoder in pair.decoders:
            decoder.process.kill()
        eventually(lambda: not pair.servers[0].http.get("/ready").is_success)
        eventually(lambda: all(decoder.process.poll() for decoder in pair.decoders))
        pair.heal()
        assert streamed_tokens(chunks) == server.ask(MESSAGE, max_tokens=60).tokens


def test_a_draining_gateway_refuses_new_work_and_finishes_the_old(pair, server, salt):
    pair.faults.arm("decode")
    with pair.servers[0].stream(MESSAGE, max_tokens=60, cache_salt=salt) as chunks:
        pair.faults.wait_until_reached()
        pair.gateways[0].process.terminate()
        eventually(lambda: pair.servers[0].http.get("/ready").status_code == 503)
        assert "stopping" in pair.servers[0].refusal(MESSAGE, status=503)["message"]
        pair.faults.release()
        assert streamed_tokens(chunks) == server.ask(MESSAGE, max_tokens=60).tokens
    assert pair.gateways[0].process.wait(PATIENCE_S) == 0


def test_callers_behind_a_load_balancer_leave_a_gateway_that_drains(pair, server, salt, meanwhile):
    (old, new), fields = pair.gateways, {"max_tokens": 60, "ignore_eos": True}
    with (
        Balancer(old.flags["grpc_port"]) as for_grpc,
        Balancer(old.flags["port"]) as for_http,
        tandem.Client(for_grpc.address, timeout=PATIENCE_S) as client,
        httpx.Client(
            base_url=f"http://{for_http.address}", timeout=PATIENCE_S, **PLAIN_HTTP
        ) as http,
    ):
        pair.faults.arm("decode")
        asking = meanwhile(client.ask, "Hi", cache_salt=salt, **fields)
        pair.faults.wait_until_reached()
        assert http.get("/ready").is_success
        for_grpc.port, for_http.port = new.flags["grpc_port"], new.flags["port"]
        old.process.terminate()
        eventually(lambda: http.get("/ready").status_code == 503)
        assert http.get("/ready").is_success
        assert client.describe().max_model_len
        assert old.process.poll() is None
        pair.faults.release()
        assert asking.result().text == server.ask(user("Hi"), **fields).text
    assert old.process.wait(PATIENCE_S) == 0
    assert '"protocol":"grpc","outcome":"ok"' in old.log.read_text().rpartition("Stopping:")[2]


def test_a_drain_waits_for_a_large_answer_to_be_read(pair):
    fields = {"max_tokens": 1000, "n": 5, "logprobs": True, "top_logprobs": 20}
    with over_http(pair.servers[0], user("Hi"), **fields) as connection:
        received = connection.recv(100)
        pair.gateways[0].process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            pair.gateways[0].process.wait(1.5)
        while data := connection.recv(1 << 20):
            received += data
    assert json.loads(received.partition(b"\r\n\r\n")[2])["usage"]["completion_tokens"] == 5000
    assert pair.gateways[0].process.wait(PATIENCE_S) == 0


def test_a_drain_that_runs_out_of_time_says_so_in_the_stream(lone):
    with holding() as held, lone.servers[0].stream(user("Hi"), cache_salt=held) as chunks:
        lone.gateways[0].process.terminate()
        assert list(chunks)[-1]["error"]["message"] == "The gateway is stopping."
    assert lone.gateways[0].process.wait(PATIENCE_S) == 0


def test_a_drain_that_runs_out_of_time_says_so_over_grpc(lone):
    with (
        holding() as held,
        lone.client() as client,
        client.stream("Hi", ignore_eos=True, cache_salt=held) as stream,
    ):
        next(deltas := iter(stream))
        lone.gateways[0].process.terminate()
        with pytest.raises(tandem.Unavailable, match="The gateway is stopping"):
            list(deltas)
    assert lone.gateways[0].process.wait(PATIENCE_S) == 0


def test_a_decoders_drain_that_runs_out_of_time_moves_the_answer(tiers, tiny, pair, server):
    wiring = {"encoder": pair.encoders[0].address, "prepare": pair.faults}
    hasty = tiers.start("decoder", tiny, drain_timeout=0.1, **wiring)
    hasty.wait_until_listening()
    gateway = tiers.gateway(pair.servers[0], decoder=hasty.address, **wiring)
    fields = {"max_tokens": 60}
    with ExitStack() as stack:
        with holding() as held:
            chunks = stack.enter_context(gateway.stream(MESSAGE, cache_salt=held, **fields))
            hasty.process.terminate()
            assert hasty.process.wait(PATIENCE_S) == 0
        hasty.stop()
        hasty.start()
        assert streamed_tokens(chunks) == server.ask(MESSAGE, **fields).tokens
    assert "goes on after: The decoder is stopping." in gateway.tiers[0].log.read_text()
    for tier in (hasty, gateway.tiers[0]):
        tier.stop()
