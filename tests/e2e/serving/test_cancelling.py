"""Closing a stream at any moment frees every block and lease, and harms no other request."""

import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tandem_core.v1 import gateway_pb2
from tests.support.messages import image, scene, user
from tests.support.tiers.cluster import PATIENCE_S, eventually, over_http
from tests.support.tiers.cues import TOKENS_BEFORE_A_HOLD, holding
from tests.support.tiers.inner_calls import completion, source_of

LONG = 3500


def over_http_streamed(server, message, **fields):
    return over_http(server, message, stream=True, **fields)


@contextmanager
def over_grpc(server, message, **fields):
    request = gateway_pb2.ChatRequest(completion=completion(message, ignore_eos=True, **fields))
    call = server.gateway.Chat(iter([request]))
    yield call
    call.cancel()


CLIENTS = [over_http, over_http_streamed, over_grpc]


@pytest.mark.parametrize("connect", CLIENTS)
def test_hanging_up_before_the_first_token(meddled, connect):
    (server, meddler), released = meddled, threading.Event()
    meddler.on_fetch = lambda replies: replies if released.wait(PATIENCE_S) else ()
    before = server.decoder_state().generated_tokens
    with connect(server, user(image(scene(30))), max_tokens=LONG):
        eventually(lambda: server.decoder_state().reserved_embedding_bytes)
        assert server.encoder_state().open_leases == 1
    eventually(server.holds_nothing)
    released.set()
    assert server.decoder_state().generated_tokens == before


@pytest.mark.parametrize("connect", CLIENTS)
def test_hanging_up_during_the_answer(server, connect):
    before = server.decoder_state().generated_tokens
    with holding() as held:
        with connect(server, user(image(scene(31))), max_tokens=LONG, cache_salt=held):
            eventually(lambda: server.decoder_state().generated_tokens > before)
            eventually(lambda: server.encoder_state().open_leases == 0)
            eventually(lambda: server.decoder_state().reserved_embedding_bytes == 0)
            assert server.decoder_state().used_blocks, "both must end before the answer does"
        eventually(server.holds_nothing)
    assert server.decoder_state().generated_tokens - before < LONG


def test_cancelling_after_the_answer_and_again(server):
    with over_grpc(server, user(image(scene(32))), max_tokens=3) as call:
        assert list(call)[-1].finished.usage.completion_tokens == 3
        call.cancel()
    assert len(server.ask(user("Hi")).tokens) == 24


def test_hanging_up_halfway_through_an_upload_leaves_no_file(server):
    data, outgoing = bytes(200_000), queue.SimpleQueue()
    before = server.encoder_state().spooled_source_bytes
    message = {"role": "user", "parts": [{"media": {"source": source_of(data)}}]}
    outgoing.put(gateway_pb2.ChatRequest(completion={"messages": [message]}))
    call = server.gateway.Chat(iter(outgoing.get, None))
    assert next(call).HasField("upload")
    outgoing.put(gateway_pb2.ChatRequest(chunk={"data": data[:100_000]}))
    eventually(lambda: server.encoder_state().spooled_source_bytes > before)
    call.cancel()
    outgoing.put(None)
    eventually(lambda: server.encoder_state().spooled_source_bytes == before)


def test_a_stop_string_stops_the_decoder_too(server):
    text = server.ask(user("Hi"), max_tokens=TOKENS_BEFORE_A_HOLD - 1).text
    before, stop = server.decoder_state().generated_tokens, text[2:5]
    with holding() as held:
        reply = server.ask(user("Hi"), stop=stop, max_tokens=LONG, cache_salt=held)
        assert (reply.text, reply.choice["finish_reason"]) == (text.partition(stop)[0], "stop")
        eventually(server.holds_nothing)
    assert server.decoder_state().generated_tokens - before < LONG


def test_callers_who_leave_at_random_moments_change_nobodys_answer(server, cramped):
    messages = [user(image(scene(40 + n), max_dynamic_patch=4), "Why?") for n in range(4)]
    expected = [server.ask(message, max_tokens=60).tokens for message in messages]

    def visit(seed):
        rng = random.Random(seed)
        which, fields = rng.randrange(4), {"max_tokens": 60, "cache_salt": str(rng.randrange(3))}
        if seed % 3 == 0:
            assert cramped.ask(messages[which], **fields).tokens == expected[which]
            return
        with rng.choice(CLIENTS)(cramped, messages[which], **fields):
            time.sleep(rng.random() ** 3 * 0.4)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(visit, range(90)))
