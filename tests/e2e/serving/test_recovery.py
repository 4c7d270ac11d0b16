"""Answers that continue after the decoder has lost what it had of them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from tandem_core.contract import GB
from tandem_core.errors import EmbeddingGone
from tandem_core.v1.encoder_pb2 import FetchRequest
from tests.support.messages import image, scene, user
from tests.support.models.tiny_model import ROWS_PER_TILE, WIDTH
from tests.support.tiers.cluster import eventually, streamed_tokens
from tests.support.tiers.cues import holding
from tests.support.tiers.inner_calls import generate_request, generated, raising


@pytest.fixture(scope="module")
def forgetful(tiers, tiny):
    """Its encoder stores no embeddings, and its decoder has room for one context."""
    encoder = tiers.start("encoder", tiny, embedding_cache_gb=1e-9)
    return tiers.server(tiny, encoder, max_model_len=2000, kv_cache_gb=0.00052)


def test_another_decoder_resumes_a_sampled_answer_with_the_same_tokens(server, cramped):
    sampling = {"temperature": 1, "seed": 5, "frequency_penalty": 1, "max_tokens": 40}
    with generate_request(server, user(image(scene(50))), **sampling) as request:
        whole = generated(server, request)
        request.resume_token_ids.extend(whole[:17])
        assert generated(cramped, request) == whole[17:]


def test_a_handle_can_be_fetched_only_while_it_is_leased_or_stored(forgetful):
    with generate_request(forgetful, user(image(scene(51), detail="low"))) as request:
        fetch = FetchRequest(request_id="test", handles=[request.prompt[1].span.handle])
        assert any(reply.data for reply in forgetful.encoder.Fetch(fetch))
    eventually(forgetful.holds_nothing)
    with raising(EmbeddingGone):
        list(forgetful.encoder.Fetch(fetch))


def test_an_answer_goes_on_when_its_prefix_its_lease_and_its_embeddings_are_all_gone(forgetful):
    message = user(image(scene(52)), "What is this?")
    expected = forgetful.ask(message, max_tokens=1500, cache_salt="both").tokens
    runs = forgetful.encoder_state().encoded_units
    # The older request grows until it has taken every block from the younger one, which began
    # from the prefix cache and so never fetched its first tiles.
    with (
        holding("both", until_there_are=2),
        forgetful.stream(user("Hi"), max_tokens=None, cache_salt="both") as older,
        forgetful.stream(message, max_tokens=1500, cache_salt="both") as younger,
    ):
        assert streamed_tokens(younger) == expected
        assert list(older)[-1]["choices"][0]["finish_reason"] == "length"
    assert forgetful.encoder_state().encoded_units - runs >= 13, "it must have planned again"


@pytest.mark.parametrize("stores_embeddings", [True, False])
def test_preempted_answers_share_an_embedding_budget_that_fits_one(
    tiers, tiny, encoder, server, stores_embeddings
):
    if not stores_embeddings:
        encoder = tiers.start("encoder", tiny, embedding_cache_gb=1e-9)
    one_tile_gb = 4 * ROWS_PER_TILE * WIDTH / GB
    limits = {
        "max_model_len": 400,
        "kv_cache_gb": 0.00011,
        "embedding_budget_gb": 1.5 * one_tile_gb,
    }
    tight = tiers.server(tiny, encoder, **limits)
    messages = [user(image(scene(60 + number), detail="low")) for number in range(6)]
    fields = {"max_tokens": 350, "temperature": 1, "seed": 1}
    with holding(until_there_are=4) as held, ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(partial(tight.ask, cache_salt=held, **fields), messages))
    assert tight.decoder_state().preemptions >= 3
    assert [each.tokens for each in replies] == [server.ask(m, **fields).tokens for m in messages]
    eventually(tight.holds_nothing)


class _Lost(grpc.RpcError):
    def code(self):
        return grpc.StatusCode.UNAVAILABLE

    def details(self):
        return "The encoder is stopping."

    def trailing_metadata(self):
        return ()


def test_an_encoder_that_reads_a_file_differently_does_not_take_over(meddled):
    server, meddler = meddled

    def as_another_release(replies):
        for reply in replies:
            for layout in reply.plan.layouts:
                spans = [each.span for each in layout.segments if each.HasField("span")]
                spans[0].handle = bytes(32)
            yield reply

    def be_replaced(_):
        meddler.on_encode = as_another_release
        raise _Lost

    meddler.on_fetch = be_replaced
    error = server.refusal(user(image(scene(70), detail="low")), status=503)
    assert "read it differently" in error["message"]
