"""Requests that other servers take. Each field is honoured, has no effect, or is refused."""

import pytest

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tandem_gateway.inputs import limits
from tests.support.media.drawing import encoded
from tests.support.messages import assistant, clip, data_url, image, scene, user, video
from tests.support.tiers.cluster import streamed_tokens

PHOTO, CLIP = data_url(encoded(scene(70), "PNG")), data_url(clip(), "video/mp4")
FRAMES = [data_url(encoded(scene(n), "JPEG")) for n in range(3)]
HI = user("Hi")


def tokenized(server, *messages, **fields):
    response = server.http.post("/tokenize", json={"messages": messages, **fields})
    assert response.is_success, response.text
    return response.json()


def test_fields_that_cannot_change_the_answer_are_accepted(server):
    fields = {"reasoning_effort": "high", "verbosity": "low", "enable_thinking": False}
    fields |= {"prompt_cache_options": {"mode": "implicit"}, "priority": 5, "session_id": "s"}
    fields |= {"prediction": {"type": "content", "content": "A"}, "bad_words": []}
    cached = {"cache_control": {"type": "ephemeral"}}
    earlier = {"id": "m", "provider_specific_fields": {"refusal": None}, "refusal": None, **cached}
    labelled = [user({"type": "text", "text": "Hi", **cached}), assistant("A") | earlier, HI]
    assert server.ask(*labelled, **fields).tokens == server.ask(HI, assistant("A"), HI).tokens


def test_a_prompt_is_counted_as_plain_text_without_the_template(server):
    text, tokenizer = "What is <image>?", Tokenizer(Checkpoint(server.model))
    counted = server.http.post(
        "/tokenize", json={"prompt": text, "add_special_tokens": True}
    ).json()
    assert tokenizer.decode(counted["tokens"], skip_special_tokens=True) == text
    assert counted["count"] == len(counted["tokens"])
    both = server.http.post("/tokenize", json={"prompt": text, "messages": [HI]})
    assert both.json()["error"]["message"] == "prompt cannot go with messages."


def test_a_top_p_of_0_is_greedy(server):
    assert server.ask(HI, top_p=0, temperature=2).tokens == server.ask(HI, temperature=0).tokens


def test_a_max_tokens_of_minus_1_is_no_limit(server):
    last = server.ask(HI).tokens[-1]
    unlimited = server.ask(HI, max_tokens=-1, stop_token_ids=[last])
    assert unlimited.tokens == server.ask(HI, max_tokens=None, stop_token_ids=[last]).tokens
    assert len(server.ask(HI, max_tokens=-1, max_completion_tokens=2).tokens) == 2


def test_continuous_usage_stats_puts_the_usage_so_far_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with server.stream(HI, stream_options=options) as stream:
        *chunks, last = stream
    for count, chunk in enumerate(chunks, 1):
        assert chunk["usage"]["completion_tokens"] == len(streamed_tokens(chunks[:count]))
        assert chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"] > 0
    assert chunks[-1]["usage"] == last["usage"]


@pytest.mark.parametrize(
    ("given", "standard"),
    [
        ("Hi", {"type": "text", "text": "Hi"}),
        ({"type": "input_text", "text": "Hi"}, {"type": "text", "text": "Hi"}),
        ({"image_url": PHOTO}, image(scene(70))),
        ({"type": "image", "url": PHOTO}, image(scene(70))),
        (image(scene(70), detail="original", format="image/png"), image(scene(70), detail="high")),
        (image(scene(70)) | {"max_pixels": 4096}, image(scene(70), max_pixels=4096)),
        ({"type": "image", "image": PHOTO, "max_pixels": 4096}, image(scene(70), max_pixels=4096)),
        (
            {"type": "video", "video": CLIP, "nframes": 2, "video_start": 1},
            video(clip(), num_frames=2, start_s=1),
        ),
    ],
    ids=["string", "input_text", "untyped", "url", "original", "beside", "image", "video"],
)
def test_other_spellings_of_a_part_give_the_same_prompt(server, given, standard):
    spelled = {"role": "user", "content": [given]}
    assert tokenized(server, spelled) == tokenized(server, user(standard))


@pytest.mark.parametrize(
    ("kwargs", "same"),
    [
        ({"size": {"longest_edge": 64}}, {"max_pixels": 4096}),
        ({"size": {"longest_edge": 100}}, {"longest_edge": 100}),
        ({"max_dynamic_patch": 1}, {"detail": "low"}),
        ({"size": {"min_pixels": 65536}}, {"min_pixels": 65536}),
        ({"images_kwargs": {"size": {"longest_edge": 128}}}, {"max_dynamic_patch": 4}),
    ],
)
def test_a_processors_arguments_bound_the_picture(server, kwargs, same):
    sized = tokenized(server, user(image(scene(70))), mm_processor_kwargs=kwargs)
    assert sized == tokenized(server, user(image(scene(70), **same)))
    assert sized != tokenized(server, user(image(scene(70))))


def test_an_older_encoder_cannot_drop_size(meddled):
    def as_an_older_encoder(replies):
        for reply in replies:
            for layout in reply.plan.layouts:
                layout.knows_edges = False
            yield reply

    old, meddler = meddled
    meddler.on_encode = as_an_older_encoder
    refusal = old.refusal(
        user(image(scene(70))), mm_processor_kwargs={"size": {"longest_edge": 64}}
    )
    assert "too old to take size" in refusal["message"]


def test_a_list_of_frames_is_a_video(server):
    part = {"type": "video", "video": FRAMES}
    kwargs = {"fps": [0.5], "do_sample_frames": False}
    reply = server.ask(user(part), mm_processor_kwargs=kwargs, max_tokens=1)
    assert reply["media"][0]["timestamps_s"] == [0, 2, 4]


def test_media_under_another_name_does_not_count_as_text(server):
    padded = data_url(encoded(scene(70), "PNG") + bytes(limits.MAX_TEXT))
    assert tokenized(server, user({"type": "image", "image": padded}))["media"]


@pytest.mark.parametrize(
    ("kwargs", "frames"),
    [
        ({"do_sample_frames": True, "fps": [1.0, 1.0]}, 2),
        ({"fps": []}, 4),
        ({"max_frames": 3}, 3),
        ({"do_sample_frames": False}, 20),
        ({"videos_kwargs": {"do_sample_frames": False, "fps": [1]}}, 2),
    ],
)
def test_qwens_video_arguments_choose_the_frames(server, kwargs, frames):
    [report] = tokenized(server, user(video(clip())), mm_processor_kwargs=kwargs)["media"]
    assert len(report["timestamps_s"]) == frames


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"truncate_prompt_tokens": 5}, "is not supported. Tandem never cuts a prompt"),
        ({"guided_grammar": "root ::= x"}, "Give a JSON schema, a regular expression"),
        ({"mm_processor_kwargs": {"fps": [1, 2]}}, "mm_processor_kwargs.fps has several rates"),
        ({"mm_processor_kwargs": {"size": {"height": 9}}}, "size may have only shortest_edge"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "Give one"),
        ({"messages": [HI | {"reasoning": "A", "reasoning_content": "B"}]}, "which differ"),
        ({"messages": [user({"image": PHOTO, "resized_width": 9})]}, "Set min_pixels and max"),
        ({"messages": [user({"image": PHOTO, "colour": 9})]}, "colour is not a known field"),
        ({"messages": [user({"type": "video", "video": []})]}, "the URL of each frame"),
        ({"messages": [user({"type": "video", "video": ["a", *FRAMES]})]}, "Use one kind"),
        ({"messages": [user(image(scene(70), detail="low") | {"detail": "high"})]}, "given twice"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_with_the_reason(server, fields, words):
    assert words in server.refusal(HI, **fields)["message"]
