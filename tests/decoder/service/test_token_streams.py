"""A request's tokens leave through StreamTokens, and its Generate call still has all of them."""

import asyncio
from types import SimpleNamespace

import pytest

from tandem_core.errors import InvalidRequest, TandemError
from tandem_core.v1.decoder_pb2 import GeneratedToken, GenerateRequest, StreamTokensRequest
from tandem_decoder.engine.request_state import FetchStats, Output
from tandem_decoder.service.streaming import stream_outputs
from tandem_decoder.service.token_streams import OutputQueue, TokenStreams
from tests.support.tiers.inner_calls import raising


def token(token_id, **fields):
    return Output(GeneratedToken(token_id=token_id), **fields)


def sent(*outputs, **sampling):
    """Returns what Generate and StreamTokens write, if each output has a step of its own."""
    responses, carried = asyncio.Queue(), asyncio.Queue()
    request = SimpleNamespace(first_step_at=0, arrived_at=0, num_cached_tokens=0)
    request.fetch_stats, request.inputs = FetchStats(), SimpleNamespace(prompt=())

    async def run():
        streams = TokenStreams()
        queue = OutputQueue(streams, GenerateRequest(stream_id=b"a", call_id=7, sampling=sampling))
        calls = asyncio.gather(
            streams.serve(b"a", SimpleNamespace(write=carried.put)),
            stream_outputs(request, queue, SimpleNamespace(write=responses.put), lambda: None),
        )
        for output in outputs:
            await asyncio.sleep(0)
            queue.put_nowait(output)
        queue.put_nowait(TandemError("The end."))
        with pytest.raises(TandemError, match="The end"):
            await calls

    asyncio.run(run())
    return [[each.get_nowait() for _ in range(each.qsize())] for each in (responses, carried)]


def test_an_error_comes_after_all_tokens():
    (first, last), [carried] = sent(token(5), token(0), token(6))
    assert (first.tokens[0].token_id, first.continues_in_stream) == (5, True)
    assert (carried.call_ids, carried.token_counts, carried.token_ids) == ([7], [1], [0])
    assert (last.streamed_token_ids, last.continues_in_stream) == ([0, 6], False)


def test_a_request_that_runs_alone_joins_only_when_that_has_ended():
    responses, _ = sent(token(1, is_alone=True), token(2, is_alone=True), token(3), token(4))
    assert [each.continues_in_stream for each in responses] == [False, False, True, False]


def test_tokens_with_logprobs_stay_in_their_own_call():
    responses, carried = sent(token(1), token(2), token(3), top_logprobs=0)
    assert ([len(each.tokens) for each in responses], carried) == ([1, 1, 1], [])


def test_a_stream_needs_an_id(server):
    with raising(InvalidRequest) as caught:
        next(server.decoder.StreamTokens(StreamTokensRequest()))
    assert caught.value.param == "stream_id"
