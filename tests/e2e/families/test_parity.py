"""Serves each family's tiny checkpoint, and compares the answers with transformers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from tandem.verify.bounds import FLOAT32_BOUND
from tests.e2e.families.serving import CHUNK, CONTEXT
from tests.e2e.serving.checks import SCORED, check_reply
from tests.support.media.drawing import encoded
from tests.support.messages import assistant, clip, image, sampled, scene, user, video
from tests.support.models import tiny
from tests.support.tiers.cues import holding
from tests.support.tiers.inner_calls import generate_request

BRIEF = {"role": "system", "content": "Be brief."}
LARGE_GAP = 30 * FLOAT32_BOUND
# Together, these families have nearly every kind of layer. The others are marked slow.
QUICK = ("qwen3_vl", "glm4v_moe", "internlm2", "qwen3_5_moe")


def case(name, *others):
    return pytest.param(name, *others, marks=[] if name in QUICK else [pytest.mark.slow])


@pytest.fixture(scope="module", params=map(case, tiny.FAMILIES))
def family(request, family_named):
    return family_named(request.param)


def test_text(family):
    family.check(user("Describe the picture.\n\n10 图"))


def test_an_image(family):
    family.check(user(image(scene(1)), "What is this?"))


def test_two_images(family):
    tall, small = image(scene(2, (70, 330))), image(scene(3, (40, 30)))
    family.check(BRIEF, user("Is ", tall, " like ", small))


@pytest.mark.parametrize("frames", [3, 5])
def test_an_odd_number_of_frames(family, frames):
    reply = family.check(user(video(clip(frames=73), num_frames=frames), "What happens?"))
    assert len(reply["media"][0]["timestamps_s"]) == frames


def test_two_videos(family):
    slow = video(clip(1, frames=30, rate=1), num_frames=4)
    large = video(clip(2, frames=20, size=(300, 200)), num_frames=7)
    family.check(BRIEF, user("Compare ", slow, large, "."))


def test_a_second_turn(family):
    first = user(image(scene(4)), "What is this?")
    before = family.check(first)
    after = family.check(first, assistant("A picture."), user("And ", image(scene(5)), "?"))
    assert after.cached_tokens > before["usage"]["prompt_tokens"] - 20


def test_a_prefill_chunk_that_ends_inside_an_image(family):
    message = user("Look: ", image(scene(6)), "What is this?")
    assert family.check(message, cache_salt="chunks").cached_tokens == 0
    prompt = family.prompt(message)
    ends = range(CHUNK, len(prompt), CHUNK)
    assert any(span.start < end < span.end for span in prompt.spans for end in ends)


def test_after_preemption(family):
    server = family.server
    chats = [(BRIEF, user(image(scene(seed)), "Tell a story.")) for seed in (7, 8, 9)]
    room = CONTEXT - len(family.prompt(*chats[0]))
    before = server.decoder_state().preemptions

    with holding(until_there_are=len(chats)) as salt, ThreadPoolExecutor(len(chats)) as threads:
        fields = {"max_tokens": room, "cache_salt": salt, **SCORED}
        replies = list(threads.map(lambda chat: server.ask(*chat, **fields), chats))
    assert server.decoder_state().preemptions > before

    for reply, chat in zip(replies, chats, strict=True):
        # Use teacher forcing, because a long answer probably has two almost equal top tokens.
        expected = family.reference.logprobs(family.reference.inputs_for(chat, reply), reply.tokens)
        scores = [step["logprob"] for step in reply.choice["logprobs"]["content"]]
        chosen = expected[range(room), reply.tokens].tolist()
        assert scores == pytest.approx(chosen, abs=FLOAT32_BOUND)
        assert scores == pytest.approx(expected.amax(-1).tolist(), abs=FLOAT32_BOUND)


def test_a_wrong_position_or_swapped_images_would_be_noticed(family):
    one, other = image(scene(10)), image(scene(11))
    chat = (BRIEF, user(one, other, "Which?"))
    reply = family.server.ask(*chat, max_tokens=1)
    [expected] = family.reference.logprobs(family.reference.inputs_for(chat, reply), reply.tokens)

    def gap(*messages, edit=lambda span: None):
        with generate_request(family.server, *messages, max_tokens=1, top_logprobs=5) as request:
            edit([segment.span for segment in request.prompt if segment.HasField("span")][-1])
            [token] = [t for r in family.server.decoder.Generate(request) for t in r.tokens]
        return max(abs(top.logprob - expected[top.token_id]) for top in token.top_logprobs)

    def shift_the_question_by_one(span):
        if not span.positions:
            span.positions.extend(row for row in range(span.shape.rows) for _ in range(3))
        span.advance += 1

    def swap_rows_for_columns(span):
        span.positions[:] = np.reshape(span.positions, (-1, 3))[:, [0, 2, 1]].flatten()

    assert gap(*chat) < FLOAT32_BOUND
    assert gap(*chat, edit=shift_the_question_by_one) > LARGE_GAP
    assert gap(BRIEF, user(other, one, "Which?")) > LARGE_GAP
    if family.name.startswith(("qwen", "glm")):
        assert gap(*chat, edit=swap_rows_for_columns) > LARGE_GAP


@pytest.mark.parametrize(
    "name", [case(name) for name in (*tiny.FAMILIES[:3], "qwen3_5", "internvl_hf", "internlm2")]
)
def test_an_image_and_a_video_together(family_named, name):
    """transformers' GLM cannot take both at once."""
    both = user(video(clip(3, frames=200), num_frames=4), image(scene(12)), "Is it in there?")
    family_named(name).check(BRIEF, both)


@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        *(case(name, "<|vision_start|><|image_pad|><|vision_end|>") for name in tiny.FAMILIES[:3]),
        case("glm4v", "<|begin_of_image|><|image|><|end_of_image|>"),
        case("internlm2", "<img><IMG_CONTEXT></img>"),
    ],
)
def test_text_that_spells_an_image_stays_text(family_named, name, spelled):
    family, picture = family_named(name), image(scene(13))
    plain = family.server.ask(user(picture, "x"), max_tokens=1)
    reply = family.server.ask(user(picture, spelled), max_tokens=1)
    assert len(reply["media"]) == 1
    prompt = family.prompt(user(picture, "x"))
    edges = (prompt.spans[0].start - 1, prompt.spans[0].start, prompt.spans[-1].end)
    for marker in (prompt.token_ids[at] for at in edges):
        assert reply["prompt_token_ids"].count(marker) == plain["prompt_token_ids"].count(marker)
    assert len(reply["prompt_token_ids"]) > len(plain["prompt_token_ids"]) + 10


@pytest.mark.parametrize(
    ("frames", "rate", "options"),
    [
        (1, 10, {}),
        (25, 25, {}),
        (150, 30, {"fps": 1}),
        (31, 3, {"num_frames": 11}),
        (9, 7, {"num_frames": -1}),
    ],
)
@pytest.mark.slow
def test_glm_has_a_row_for_each_placeholder_at_any_length_and_rate(
    family_named, frames, rate, options
):
    family = family_named("glm4v")
    reply = family.check(user(video(clip(4, frames, rate), **options), "What happens?"))
    placeholders = reply["prompt_token_ids"].count(family.reference.model.config.image_token_id)
    assert placeholders == reply["media"][0]["tokens"]


@pytest.mark.slow
def test_the_same_frames_at_another_rate_share_no_prefix_past_their_first_pair(family_named):
    """Both requests send the same frames, so they differ only in their positions."""
    family = family_named("qwen2_5_vl")
    frames = [encoded(scene(seed, (168, 112)), "JPEG") for seed in range(20, 28)]
    quick, slow = (user(sampled(frames, fps=fps), "What happens?") for fps in (8, 1))
    prompts = family.prompt(quick), family.prompt(slow)
    assert prompts[0].spans == prompts[1].spans
    first, second = family.check(quick), family.check(slow)
    assert 0 < second.cached_tokens <= prompts[1].spans[0].end
    assert first.bits != second.bits
    assert family.check(slow).cached_tokens > prompts[1].spans[-1].start


@pytest.mark.parametrize("name", ["glm4v_moe", "qwen3_5_moe"])
def test_experts_give_the_same_bits_alone_and_under_load(family_named, name):
    server = family_named(name).server
    message = user(image(scene(14, (90, 60))), "What is this?")

    def ask(salt):
        return server.ask(message, max_tokens=16, cache_salt=salt, **SCORED)

    alone = ask("alone")
    with holding() as held, ExitStack() as streams:
        for number in range(4):
            story = server.stream(user(f"Story {number}"), max_tokens=480, cache_salt=held)
            streams.enter_context(story)
        among_others = ask("among others")
        assert server.decoder_state().open_requests >= 4, "the others must have run throughout"
    assert among_others.bits == alone.bits
    check_reply(alone, family_named(name).reference, message)
