"""An answer is the same whatever happens to the stream that carries many requests' tokens."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from tandem_core.v1.decoder_pb2_grpc import DecoderServicer, add_DecoderServicer_to_server
from tandem_core.v1.gateway_pb2 import ChatRequest
from tandem_core.v1.gateway_pb2_grpc import GatewayStub
from tests.support.messages import user
from tests.support.metrics import value_of
from tests.support.patience import PATIENCE_S, eventually
from tests.support.tiers.cluster import streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.inner_calls import completion

QUESTIONS = [user("Hi"), user("Why?")]
SAMPLED = {"max_tokens": 300, "temperature": 1, "seed": 3}


class Relay(DecoderServicer):
    """Passes calls on to a real decoder. A test may alter the replies of StreamTokens."""

    def __init__(self, decoder):
        self._real = decoder
        self.reset()

    def reset(self):
        self.on_stream = iter
        self.streaming_decoder = self._real
        self.is_older = False
        self.calls, self.streams, self.refusals = [], [], 0
        self.carried = []  # What the decoder has sent through StreamTokens.

    def DescribeDecoder(self, request, context):
        return self._real.DescribeDecoder(request)

    def Generate(self, request, context):
        self.calls.append(call := self._real.Generate(request))
        return self._pass_on(call, call, context)

    def StreamTokens(self, request, context):
        if self.is_older:
            self.refusals += 1
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
        self.streams.append(call := self.streaming_decoder.StreamTokens(request))
        return self._pass_on(call, self.on_stream(self._noted(call)), context)

    def _noted(self, replies):
        for reply in replies:
            self.carried.append(reply)
            yield reply

    def _pass_on(self, call, replies, context):
        if not context.add_callback(call.cancel):
            call.cancel()
        try:
            yield from replies
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "The relay timed out.")


@pytest.fixture(scope="module")
def _relayed(tiers, _server):
    relay, listener = Relay(_server.decoder), grpc.server(ThreadPoolExecutor(16))
    add_DecoderServicer_to_server(relay, listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    yield tiers.gateway(_server, decoder=f"127.0.0.1:{port}"), relay
    listener.stop(grace=None)


@pytest.fixture
def relayed(_relayed, server):
    _, relay = _relayed
    relay.reset()
    yield _relayed
    eventually(lambda: all(stream.done() for stream in relay.streams))


@contextmanager
def two_answers(front, server):
    """Yields a function that runs steps until a condition holds. Then checks both answers."""

    def step_until(condition):
        eventually(lambda: server.ask(user("Go"), max_tokens=1) and condition())

    with ExitStack() as stack:
        with holding() as held:
            fields = SAMPLED | {"cache_salt": held}
            answers = [stack.enter_context(front.stream(each, **fields)) for each in QUESTIONS]
            yield step_until
        for question, chunks in zip(QUESTIONS, map(list, answers), strict=True):
            expected = server.ask(question, logprobs=True, **SAMPLED)  # It uses no token stream.
            assert streamed_tokens(chunks) == expected.tokens
            texts = (chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
            assert "".join(texts) == expected.text


def carries_both(relay):
    return any(len(reply.call_ids) == 2 for reply in relay.carried)


def test_one_message_carries_the_tokens_of_several_requests(relayed, server):
    front, relay = relayed
    with two_answers(front, server) as step_until:
        step_until(lambda: carries_both(relay))
    assert (len(relay.calls), len(relay.streams)) == (2, 1)


def test_tokens_reach_the_client_while_the_answer_is_open(relayed, server):
    front, relay = relayed
    with holding() as held, front.stream(user("Hi"), cache_salt=held, **SAMPLED) as chunks:
        eventually(lambda: server.ask(user("Go"), max_tokens=1) and relay.carried)
        carried = list(relay.carried[0].token_ids)
        assert any(chunk["choices"][0]["token_ids"] == carried for chunk in chunks)
        assert not relay.calls[0].done()


def test_an_older_decoder_sends_all_tokens_through_generate(relayed, server):
    front, relay = relayed
    relay.is_older = True
    with two_answers(front, server) as step_until:
        step_until(lambda: relay.refusals)
    assert len(relay.calls) == 2


def test_the_end_of_an_answer_may_overtake_its_tokens(relayed, server):
    (front, relay), is_late = relayed, threading.Event()
    relay.on_stream = lambda replies: (reply for reply in replies if not is_late.is_set())
    with two_answers(front, server) as step_until:
        step_until(lambda: carries_both(relay))
        is_late.set()


def test_answers_go_on_when_the_stream_breaks_and_loses_tokens(relayed, server):
    (front, relay), is_lossy = relayed, threading.Event()
    relay.on_stream = lambda replies: (reply for reply in replies if not is_lossy.is_set())
    with two_answers(front, server) as step_until:
        step_until(lambda: carries_both(relay))
        is_lossy.set()
        count = len(relay.carried)
        step_until(lambda: len(relay.carried) > count)
        relay.streams[0].cancel()
    assert len(relay.calls) == 2


@pytest.mark.parametrize("field", ["call_ids", "token_counts", "token_ids"])
def test_answers_go_on_without_a_stream_whose_counts_are_wrong(relayed, server, field):
    front, relay = relayed

    def shortened(reply):
        del getattr(reply, field)[0]
        return reply

    relay.on_stream = lambda replies: map(shortened, replies)
    with two_answers(front, server) as step_until:
        step_until(lambda: relay.carried and relay.streams[0].done())
    assert len(relay.calls) == 2


def test_a_proxy_may_send_the_stream_to_another_decoder(relayed, server, cramped):
    front, relay = relayed
    relay.streaming_decoder = cramped.decoder
    with two_answers(front, server) as step_until:
        step_until(lambda: relay.streams)
    assert (len(relay.calls), relay.carried) == (2, [])


def test_a_stop_string_in_the_stream_ends_only_its_own_answer(relayed, server):
    front, relay = relayed
    whole = server.ask(user("Hi"), logprobs=True, **SAMPLED).text
    stop = {"stop": whole[100:106], "n": 2}
    expected = server.ask(user("Hi"), logprobs=True, **SAMPLED, **stop)["choices"]
    with two_answers(front, server) as step_until:
        step_until(lambda: carries_both(relay))
        choices = front.ask(user("Hi"), **SAMPLED, **stop)["choices"]
    assert choices == [choice | {"logprobs": None} for choice in expected]
    assert choices[0]["finish_reason"] == "stop"


def test_a_failover_continues_after_the_tokens_that_the_stream_brought(relayed, server):
    front, relay = relayed
    with two_answers(front, server) as step_until:
        step_until(lambda: carries_both(relay))
        relay.calls[0].cancel()
        eventually(lambda: len(relay.calls) == 3)


def test_a_client_that_stops_reading_holds_up_no_other(relayed, server):
    front, relay = relayed
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    with grpc.insecure_channel(front.tiers[0].address, narrow) as channel:
        with two_answers(front, server) as step_until:
            request = completion(user("Hi"), ignore_eos=True, max_tokens=50)
            stuck = GatewayStub(channel).Chat(iter([ChatRequest(completion=request)]), PATIENCE_S)
            eventually(lambda: len(relay.calls) == 3 and relay.calls[2].done())
            relay.carried.clear()
            step_until(lambda: carries_both(relay))
        eventually(lambda: value_of(front.tiers[0], "tandem_gateway_open_requests") == 1)
        tokens = [token for response in stuck for token in response.delta.token_ids]
    assert tokens == server.ask(user("Hi"), max_tokens=50).tokens
