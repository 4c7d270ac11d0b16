"""Nothing is cut silently."""

import pytest

from tandem_core.errors import ContextLengthExceeded
from tandem_core.v1.gateway_pb2 import Completion
from tandem_gateway.inputs import context_length
from tests.support.messages import clip, image, scene, user, video


def test_max_tokens_that_does_not_fit_is_refused_with_its_numbers_before_the_tower_runs(cramped):
    message = user(image(scene(20)), image(scene(21), detail="low"), "What is this?")
    prompt = cramped.ask(message, max_tokens=1)["usage"]["prompt_tokens"]
    room, before = 400 - prompt, cramped.encoder_state().encoded_units

    for stream in (False, True):
        error = cramped.refusal(message, max_tokens=room + 1, cache_salt="unseen", stream=stream)
        assert (error["code"], error["param"]) == ("context_length_exceeded", "max_tokens")
        assert error["message"].startswith(
            f"The prompt has {prompt} tokens ({prompt - 224} of text, and 208 + 16 of media) and "
            f"max_tokens is {room + 1}. That is 401 in all, but the context holds 400"
        )
        assert f"lower max_tokens to {room}" in error["message"]
    assert cramped.encoder_state().encoded_units == before

    for max_tokens in (room, None):
        reply = cramped.ask(message, max_tokens=max_tokens)
        assert (len(reply.tokens), reply.choice["finish_reason"]) == (room, "length")


@pytest.mark.parametrize(
    ("text", "fields", "words"),
    [
        ("x" * 500, {"max_tokens": None}, "an answer needs at least 1"),
        ("x", {"max_tokens": None, "min_tokens": 399}, "min_tokens is 399"),
        ("x" * 100_000, {}, "100000 characters"),
    ],
    ids=["prompt", "min_tokens", "huge prompt"],
)
def test_other_ways_not_to_fit_are_refused_too(cramped, text, fields, words):
    error = cramped.refusal(user(text), **fields)
    assert error["code"] == "context_length_exceeded"
    assert words in error["message"] and "holds 400" in error["message"]


def test_media_far_past_the_context_is_refused_before_it_is_all_read(cramped):
    error = cramped.refusal(user(*[video(clip(), num_frames=-1)] * 6, image(b"never read")))
    assert error["code"] == "context_length_exceeded"
    assert "at least 1920 tokens" in error["message"] and "holds 400" in error["message"]


def test_media_past_the_decoders_embedding_budget_is_refused_at_once(cramped):
    before = cramped.encoder_state().encoded_units
    pictures = [image(scene(seed), max_dynamic_patch=9) for seed in (22, 23)]
    error = cramped.refusal(user(*pictures), max_tokens=1)
    assert error["code"] == "media_too_large"
    assert "40,960 bytes" in error["message"] and "40,000" in error["message"]
    assert cramped.encoder_state().encoded_units == before


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [(480, [(256, 192), (256, 192)]), (479, [(192, 192), (256, 192)]), (96, [(64, 64)] * 2)],
)
def test_max_media_tokens_lowers_the_resolution_and_reports_it(server, limit, sizes):
    message = user(image(scene(24)), image(scene(25)), video(clip(), num_frames=4))
    *images, frames = media = server.ask(message, max_media_tokens=limit)["media"]
    assert [(item["width"], item["height"]) for item in images] == sizes
    assert len(frames["timestamps_s"]) == 4
    assert sum(item["tokens"] for item in media) <= limit


def test_max_media_tokens_never_drops_frames(server):
    error = server.refusal(user(video(clip(), num_frames=4)), max_media_tokens=63)
    assert "64 tokens" in error["message"] and "63" in error["message"]


def test_a_body_past_the_limit_is_refused_with_the_limit(cramped):
    assert "500,000 bytes" in cramped.refusal(user("x" * 600_000), status=413)["message"]


def test_a_text_of_millions_of_tokens_is_refused_without_being_tokenised_whole():
    def check(text, limit):
        completion = Completion(messages=[{"parts": [{"text": text}]}])
        context_length.check_tokens(completion, encode, limit)

    def encode(text):
        lengths.append(len(text))
        return text.encode()

    lengths = []
    with pytest.raises(ContextLengthExceeded, match="over 1,000,000 tokens"):
        check("😀" * 4_000_000, 262_144)
    assert sum(lengths) <= 300_000
    check("😀" * 500_000, 2_000_000)
