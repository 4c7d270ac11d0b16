"""Answers that continue after the decoder has lost what it had of them."""

import pytest

from tandem_core.errors import EmbeddingGone
from tandem_core.v1.encoder_pb2 import FetchRequest
from tests.support.messages import image, scene, user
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
