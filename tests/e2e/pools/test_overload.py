"""Full queues refuse at once, and no request holds up the rest."""

import json
import queue
import select
from contextlib import ExitStack

import grpc
import pytest

import tandem
from tandem_core.rpc.status import translating_errors
from tandem_core.v1.decoder_pb2_grpc import DecoderStub
from tandem_core.v1.gateway_pb2 import ChatRequest, DescribeModelRequest, Resumption
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tests.e2e.serving.test_cancelling import over_grpc
from tests.support.messages import clip, image, scene, user, video
from tests.support.metrics import value_of
from tests.support.tiers import faults
from tests.support.tiers.cluster import PATIENCE_S, body_of, eventually, over_http, streamed_tokens
from tests.support.tiers.connections import connect_to, unfinished_post
from tests.support.tiers.cues import holding
from tests.support.tiers.inner_calls import completion, generate_request, raising

LONG_VIDEO = clip(seed=120, frames=60)


def refused(server, message, flag, **fields):
    response = server.post(message, **fields)
    assert response.status_code == 429 and int(response.headers["retry-after"]) >= 1
    assert response.json()["error"]["code"] == "overloaded" and flag in response.text


def test_a_queue_full_of_long_videos_refuses_another_but_takes_a_photo(lone, salt, meanwhile):
    [server], [encoder] = lone.servers, lone.encoders
    videos = [user(video(LONG_VIDEO, num_frames=30, start_s=n / 10)) for n in range(4)]
    lone.faults.arm("fetch")
    queued = [meanwhile(server.ask, m, cache_salt=f"{salt} {n}") for n, m in enumerate(videos[:3])]
    eventually(lambda: encoder.state().queued_units == 90)
    refused(server, videos[3], "--max-queued-tiles", cache_salt=salt)
    assert server.http.post("/tokenize", json={"messages": videos[3:]}).is_success

    queued.append(meanwhile(server.ask, user(image(scene(120), detail="low")), cache_salt=salt))
    eventually(lambda: encoder.state().open_leases == 4)
    lone.faults.release()
    assert all(len(each.result(PATIENCE_S).tokens) == 24 for each in queued)


@pytest.mark.parametrize(
    ("words", "count", "flag"), [(1, 6, "--max-queued-requests"), (1400, 3, "--max-queued-tokens")]
)
def test_a_full_decoder_refuses_with_a_time_and_serves_what_it_took(
    lone, meanwhile, words, count, flag
):
    [server], message = lone.servers, user("x" * words)
    lone.faults.arm("prefill")
    queued = [meanwhile(server.ask, message) for _ in range(count)]
    eventually(lambda: server.decoder_state().open_requests == count)
    refused(server, message, flag)
    with lone.client() as client, pytest.raises(tandem.Overloaded) as caught:
        client.ask("x" * words)
    assert caught.value.retry_after_s > 0
    lone.faults.release()
    assert all(len(each.result(PATIENCE_S).tokens) == 24 for each in queued)


def test_a_decoder_that_is_full_is_not_asked_again_until_it_has_room(lone, meanwhile):
    [server] = lone.servers
    lone.faults.arm("prefill")
    queued = [meanwhile(server.ask, user("Hi")) for _ in range(6)]
    eventually(lambda: server.decoder_state().open_requests == 6)
    # top_p=0 is invalid. A 429 and not a 400 shows that the refusal came before the checks.
    eventually(lambda: server.post(user("Hi")) and server.post(top_p=0).status_code == 429)
    lone.faults.release()
    assert all(each.result(PATIENCE_S) for each in queued)
    assert len(server.ask(user("Hi")).tokens) == 24


def test_bodies_count_as_they_arrive_and_one_that_trickles_is_dropped(lone):
    [server], [gateway] = lone.servers, lone.gateways
    with ExitStack() as stack:
        slow = [stack.enter_context(unfinished_post(server, 2_000_000)) for _ in range(3)]
        eventually(lambda: value_of(gateway, "tandem_gateway_open_requests") == 3)
        assert server.post(user("Hi"), user="x" * 4_000_000).is_success
        eventually(lambda: value_of(gateway, "tandem_gateway_open_requests") == 3)

        for connection in slow:
            connection.sendall(b'{"user": "' + b"x" * 1_700_000)
        eventually(lambda: value_of(gateway, "tandem_gateway_in_flight_bytes") >= 7e6)
        refused(server, user("Hi"), "--max-inflight-mb", user="x" * 10**6)
        assert len(server.ask(user("Hi")).tokens) == 24
        lone.faults.start_idle_timers()
        assert trickle(slow[0]) == b"HTTP/1.1 408"
        eventually(lambda: value_of(lone.gateways[0], "tandem_gateway_in_flight_bytes") == 0)
        lone.faults.release()
        assert server.post(user("Hi"), user="x" * 10**6).is_success


def trickle(connection):
    """Sends single bytes until the server answers."""
    while not select.select([connection], [], [], 0.05)[0]:
        connection.sendall(b"x")
    return connection.recv(12)


def test_a_grpc_upload_that_trickles_holds_nothing_and_is_dropped(lone):
    [server], [encoder], outgoing = lone.servers, lone.encoders, queue.SimpleQueue()
    media = {"source": {"digest": bytes(32), "size_bytes": 8 * 10**9}}
    outgoing.put(
        ChatRequest(completion={"messages": [{"role": "user", "parts": [{"media": media}]}]})
    )
    before = encoder.state().spooled_source_bytes
    call = server.gateway.Chat(iter(outgoing.get, None))
    assert next(call).HasField("upload")
    assert (encoder.state().spooled_source_bytes, encoder.state().queued_units) == (before, 0)
    lone.faults.start_idle_timers()
    eventually(
        lambda: outgoing.put(ChatRequest(chunk={"data": b"x"})) or not encoder.state().open_requests
    )
    outgoing.put(None)
    with raising(tandem.DeadlineExceeded):
        next(call)


def test_a_connection_whose_headers_never_end_is_closed(lone):
    with connect_to(lone.servers[0]) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: tan")
        assert connection.recv(1) == b""


def test_a_line_break_after_a_request_does_not_time_its_answer_out(lone):
    [server] = lone.servers
    lone.faults.arm("prefill")
    with over_http(server, user("Hi")) as answered, connect_to(server) as unfinished:
        eventually(lambda: server.decoder_state().open_requests)
        answered.sendall(b"\r\n")
        server.http.get("/health")
        unfinished.sendall(b"POST")
        assert unfinished.recv(1) == b""  # So the earlier timer has run too.
        lone.faults.release()
        assert answered.recv(12) == b"HTTP/1.1 200"


def test_a_grpc_call_that_sends_nothing_is_dropped(lone):
    outgoing = queue.SimpleQueue()
    lone.faults.start_idle_timers()
    with raising(tandem.DeadlineExceeded) as caught:
        next(lone.servers[0].gateway.Chat(iter(outgoing.get, None)))
    outgoing.put(None)
    assert "sent no completion" in str(caught.value)


def resuming(server, message, tokens, **fields):
    """Returns a function that makes the call."""
    fingerprint = server.gateway.DescribeModel(DescribeModelRequest()).fingerprint
    request = completion(message, max_tokens=4, ignore_eos=True, **fields)
    request.resume.CopyFrom(Resumption(fingerprint=fingerprint, answers=[{"token_ids": tokens}]))

    def call():
        with translating_errors("The gateway"):
            return list(server.gateway.Chat(iter([ChatRequest(completion=request)])))

    return call


def test_resumed_answers_pass_a_full_decoder_only_up_to_twice_its_limit(lone, meanwhile):
    [server] = lone.servers
    lone.faults.arm("prefill")
    queued = [meanwhile(server.ask, user("Hi")) for _ in range(6)]
    eventually(lambda: server.decoder_state().open_requests == 6)
    with pytest.raises(tandem.Overloaded, match="--max-queued-requests"):
        resuming(server, user("Hi"), [])()
    queued += [meanwhile(resuming(server, user("Hi"), [70])) for _ in range(6)]
    eventually(lambda: server.decoder_state().open_requests == 12)
    with pytest.raises(tandem.Overloaded, match="--max-queued-requests"):
        resuming(server, user("Hi"), [70])()
    lone.faults.release()
    assert all(each.result(PATIENCE_S) for each in queued)


def test_resumed_answers_pass_a_full_encoder_only_up_to_twice_its_limit(lone, salt, meanwhile):
    [server], [encoder], message = (
        lone.servers,
        lone.encoders,
        user(video(LONG_VIDEO, num_frames=30)),
    )
    calls = [resuming(server, message, [70], cache_salt=f"{salt} {n}") for n in range(7)]
    lone.faults.arm("fetch")
    queued = []
    for call in calls[:6]:
        queued.append(meanwhile(call))
        eventually(lambda: encoder.state().open_leases == len(queued))
    with pytest.raises(tandem.Overloaded, match="--max-queued-tiles"):
        calls[6]()
    lone.faults.release()
    assert all(each.result(PATIENCE_S) for each in queued)


def test_chunked_bodies_and_extra_answers_count_for_what_they_are(lone):
    [server] = lone.servers

    def chunked(**fields):
        body = json.dumps(body_of([user("Hi")], fields)).encode()
        headers = {"content-type": "application/json"}
        return server.http.stream(
            "POST", "/v1/chat/completions", content=iter([body]), headers=headers
        )

    with holding() as held, ExitStack() as stack:
        lasting = {"stream": True, "max_tokens": 3000, "cache_salt": held}
        assert all(stack.enter_context(chunked(**lasting)).is_success for _ in range(5))
        for _ in range(2):
            before = server.decoder_state().open_requests
            assert stack.enter_context(chunked(n=10, **lasting)).is_success
            eventually(lambda: server.decoder_state().open_requests == before + 10)  # noqa: B023
            eventually(lambda: not server.decoder_state().queued_tokens)
        refused(server, user("Hi"), "--max-inflight-mb", n=10)
        with chunked(user="x" * 2_000_000) as response:
            assert response.status_code == 429 and b"overloaded" in response.read()


def test_a_photo_goes_ahead_of_long_videos_that_came_first(lone, salt, meanwhile):
    [server], [encoder], films = lone.servers, lone.encoders, [f"{salt} {n}" for n in range(3)]
    lone.faults.arm("fetch")
    with ExitStack() as stack:
        for film in films:
            message = user(video(LONG_VIDEO, num_frames=-1))
            stack.enter_context(over_http(server, message, cache_salt=film))
        lone.faults.wait_until_reached()
        wait_for_fetches(encoder, 3)
        photo = user(image(scene(121), max_dynamic_patch=2))
        asking = meanwhile(server.ask, photo, max_tokens=1, cache_salt=salt)
        wait_for_fetches(encoder, 4)
        lone.faults.release()
        asking.result(PATIENCE_S)
    order = lone.faults.tower_order(salt, *films)
    before_its_end = order[: end_of(salt, order)]
    assert all(before_its_end.count(film) < 60 for film in films), "no video may have ended first"


def test_equal_videos_end_in_order_and_not_all_at_the_end(lone, salt, meanwhile):
    [server], [encoder], films = lone.servers, lone.encoders, [f"{salt} {n}" for n in range(6)]
    message, asked = user(video(clip(130), num_frames=8)), []
    lone.faults.arm("fetch")
    for film in films:
        asked.append(meanwhile(server.ask, message, cache_salt=film, max_tokens=1))
        wait_for_fetches(encoder, len(asked))
    # A media worker that is slower than the tower would decide the order by itself.
    lone.faults.release()
    lone.faults.slow_each_layer(0.01)
    assert all(each.result(PATIENCE_S) for each in asked)
    order = lone.faults.tower_order(*films)
    assert len(order) == 48 and end_of(films[0], order) < 36


def wait_for_fetches(encoder, count):
    eventually(lambda: f" {count} fetches waiting for the tower" in encoder.dump())


def end_of(salt, order):
    """How many units the tower had run when it ended the last one with this salt."""
    return len(order) - order[::-1].index(salt)


def test_hanging_up_stops_the_tower(lone, salt):
    [server], message = lone.servers, user(video(LONG_VIDEO, num_frames=-1))
    lone.faults.arm("fetch")
    with over_grpc(server, message, max_tokens=1, cache_salt=salt):
        lone.faults.wait_until_reached()
    eventually(lone.holds_nothing)
    lone.faults.release()
    server.ask(user(image(scene(34), detail="low")), cache_salt=f"after {salt}")
    assert lone.faults.tower_order(salt) == [salt], "only the call that had begun may run"


def test_callers_that_stop_reading_hold_no_blocks_or_rows_and_clients_are_dropped(lone, server):
    [stalling], message = lone.servers, user(image(scene(122)))
    wordy = {"max_tokens": 3000, "top_logprobs": 20}
    fields = wordy | {"logprobs": True, "ignore_eos": True}
    # Without this, gRPC would widen its window and take in the whole answer unread.
    narrow = [("grpc.http2.bdp_probe", 0)]
    with (
        grpc.insecure_channel(lone.gateways[0].address, narrow) as to_gateway,
        grpc.insecure_channel(lone.decoders[0].address, narrow) as to_decoder,
        generate_request(stalling, message, **wordy) as request,
        over_http(stalling, message, stream=True, **fields) as connection,
    ):
        before = stalling.decoder_state().generated_tokens
        direct = DecoderStub(to_decoder).Generate(request)
        call = GatewayStub(to_gateway).Chat(
            iter([ChatRequest(completion=completion(message, **fields))])
        )
        eventually(lambda: stalling.decoder_state().generated_tokens > before + 1000)
        assert stalling.ask(message).tokens == server.ask(message).tokens

        lone.faults.start_idle_timers()
        eventually(lambda: stalling.decoder_state().open_requests == 1)
        eventually(lambda: not stalling.decoder_state().used_blocks)
        eventually(lambda: not stalling.decoder_state().reserved_embedding_bytes)
        assert stalling.decoder_state().open_requests == 1, "the direct call must be stuck"
        assert sum(len(response.tokens) for response in direct) == 3000

        eventually(lambda: "queues: 0 requests open" in lone.gateways[0].dump())
        with raising((tandem.DeadlineExceeded, tandem.Unavailable)):
            list(call)
        with pytest.raises(ConnectionResetError):
            while b"[DONE]" not in (data := connection.recv(1 << 20)):
                assert data


def test_running_out_of_memory_fails_that_request_and_not_its_batch(lone, server):
    [strained], fields = lone.servers, {"max_tokens": 200}
    with ExitStack() as stack:
        with holding() as held:
            neighbour = stack.enter_context(strained.stream(user("Hi"), cache_salt=held, **fields))
            too_large = {"cache_salt": faults.NEEDS_TOO_MUCH_MEMORY}
            error = strained.refusal(user("Hi"), status=500, **too_large)
        assert streamed_tokens(neighbour) == server.ask(user("Hi"), **fields).tokens
    assert "ran out of memory" in error["message"]
    assert "A step of 2 requests failed" in lone.decoders[0].log.read_text()
