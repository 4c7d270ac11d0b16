"""The tiny model through all three tiers."""

import pytest

from tests.e2e.serving.checks import check_invariance, check_parity
from tests.support.messages import assistant, clip, image, scene, user, video
from tests.support.models.reference import Reference


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="module", params=["auto", "torch"])
def exact(request, tiers, tiny):
    flags = {"dtype": "float32", "kernels": request.param}
    encoder = tiers.start("encoder", tiny, **flags)
    return tiers.server(tiny, encoder, max_num_batched_tokens=50, **flags)


@pytest.mark.parametrize(
    "messages",
    [
        [user("Describe the picture.")],
        [{"role": "system", "content": "Be brief."}, user("What", " is this? 图")],
        [user(image(scene(1)), "What is this?")],
        [user("Is ", image(scene(1, (50, 200))), " like ", image(scene(2)))],
        [user(image(scene(3), detail="low"), "\nWhat is this?")],
        [user(video(clip(frames=75, rate=1), num_frames=23), "\nDescribe the video.")],
        [user(image(scene(1)), "What is this?"), assistant("A picture."), user("Of what?")],
    ],
    ids=["text", "system", "image", "two images", "one tile", "video", "second turn"],
)
def test_float32_answers_equal_transformers(exact, reference, messages):
    check_parity(exact, reference, *messages)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 7}])
def test_results_have_the_same_bits_whatever_else_the_decoder_is_doing(server, cramped, sampling):
    message = user(image(scene(4), max_dynamic_patch=4), "What is this?")
    check_invariance(server, cramped, message, **sampling)


def test_sampling_varies_with_the_seed_and_without_one(server):
    seeds = [1, 2, None, None]
    answers = {tuple(server.ask(user("Hi"), temperature=1, seed=seed).tokens) for seed in seeds}
    assert len(answers) == 4


def test_an_answer_ends_at_the_models_end_token_or_one_that_the_request_names(server):
    ended = server.ask(user("Hi"), ignore_eos=False, logit_bias={1: 100}, min_tokens=5)
    assert (len(ended.tokens), ended.tokens[-1], ended.choice["finish_reason"]) == (6, 1, "stop")

    free = server.ask(user("Hi"))
    stopped = server.ask(user("Hi"), stop_token_ids=[free.tokens[9]])
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[9]) + 1]
    assert (free.choice["finish_reason"], stopped.choice["finish_reason"]) == ("length", "stop")
