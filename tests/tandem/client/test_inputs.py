"""Messages as dicts, pixels as arrays, and the options that shape a prompt or an answer."""

import base64
import io

import numpy as np
import openai
import pytest
import torch
from PIL import Image

import tandem
from tandem import Media, Message
from tandem.client.requests import Request
from tandem_core.v1 import gateway_pb2 as pb
from tests.support.media.drawing import encoded
from tests.support.messages import clip, data_url, image, sampled, scene, user, video

USUAL = {"max_tokens": 8, "ignore_eos": True}
NOISE = np.random.default_rng(0).integers(0, 256, (3, 20, 30, 3), np.uint8)


def uploaded(content):
    """The pixels of each picture that the client would send."""
    request = Request("", [content], {})
    item = request.completion.messages[0].parts[0].media
    stream = io.BytesIO(b"".join(chunk.data for chunk in request.chunks_of(item.source)))
    files = [stream.read(size) for size in item.frame_sizes or [-1]]
    return np.stack([Image.open(io.BytesIO(file)) for file in files])


def test_dicts_mean_what_they_do_over_http(client, server):
    animation = encoded(scene(1), "GIF", save_all=True, append_images=[scene(2)], duration=500)
    frames = [encoded(scene(seed, (64, 48)), "JPEG") for seed in range(3)]
    file = {"file_data": base64.b64encode(encoded(scene(3), "PNG")).decode(), "detail": "low"}
    messages = [
        {"role": "developer", "content": "Be brief."},
        user(image(animation, detail="low"), video(clip(), num_frames=2), "First"),
        openai.types.chat.ChatCompletionMessage(role="assistant", content="Two things."),
        user(sampled(frames, fps=1), {"type": "file", "file": file}, "Next"),
    ]
    answer = client.ask(messages, **USUAL)
    messages[2] = messages[2].model_dump()
    assert list(answer.choices[0].token_ids) == server.ask(*messages, **USUAL).tokens
    assert [item.kind for item in answer.media] == ["image", "video", "video", "image"]


def test_the_parts_of_qwen_and_transformers_hold_objects(client, tmp_path):
    scene(4).save(path := tmp_path / "a.png")
    parts = [
        {"type": "image", "image": scene(5), "detail": "low"},
        {"type": "image", "path": path, "detail": "low"},
        {"type": "video", "video": NOISE, "fps": 1},
        {"type": "image_url", "image_url": data_url(path.read_bytes())},
    ]
    same = [Media(scene(5), detail="low"), Media(path, detail="low"), Media(NOISE, fps=1), path]
    expected = client.ask("Hi", *same, **USUAL)
    assert client.ask([user(*parts, "Hi")], **USUAL).choices == expected.choices


def test_system_is_a_first_message(client):
    expected = client.tokenize([Message("system", "Be brief."), Message("user", scene(), "Hi")])
    assert client.tokenize("Hi", scene(), system="Be brief.") == expected
    with pytest.raises(tandem.InvalidRequest, match="Give one"):
        client.ask([Message("system", "A"), Message("user", "Hi")], system="B")


def test_choices_and_a_regex_bind_the_answer(client):
    assert client.ask("Hi", choices=("only this",)).text == "only this"
    assert client.ask("Hi", regex="[0-9]{3}").text.isdecimal()
    for options, words in (
        ({"choices": []}, "empty"),
        ({"choices": "yes"}, "a list"),
        ({"guided_choice": ["yes"]}, "Use choices"),
    ):
        with pytest.raises(tandem.InvalidRequest, match=words):
            client.ask("Hi", **options)


def test_media_goes_to_the_question_when_an_answer_is_continued(client, server):
    begun = {"role": "assistant", "content": "It is a"}
    answer = client.ask([user("Hi"), begun], scene(), continue_final_message=True, **USUAL)
    expected = server.ask(user(image(scene()), "Hi"), begun, continue_final_message=True, **USUAL)
    assert list(answer.choices[0].token_ids) == expected.tokens


@pytest.mark.parametrize("response", [pb.ChatResponse(started={}), pb.TokenizeResponse()])
def test_an_option_that_an_older_gateway_drops_is_an_error(response):
    Request("Hi", (), {"n": 2, "continue_final_message": False}).check_options_were_used(response)
    for option in ({"regex": "a"}, {"add_generation_prompt": False}):
        with pytest.raises(tandem.InvalidRequest, match=f"too old to take {min(option)}"):
            Request("Hi", (), option).check_options_were_used(response)


@pytest.mark.parametrize(
    ("content", "pixels"),
    [
        (NOISE, NOISE),
        (NOISE[..., ::-1], NOISE[..., ::-1]),
        (Media(list(NOISE)), NOISE),
        (Media([Image.fromarray(frame) for frame in NOISE]), NOISE),
        (torch.from_numpy(NOISE).permute(0, 3, 1, 2), NOISE),
        (NOISE[0], NOISE[:1]),
        (NOISE[0, :, :, 0], NOISE[:1, :, :, 0]),
        (NOISE[..., :1], NOISE[..., 0]),
    ],
    ids=["video", "view", "arrays", "images", "channels first", "image", "grey", "grey video"],
)
def test_pixels_are_sent_exactly(content, pixels):
    assert np.array_equal(uploaded(content), pixels)


def test_every_frame_of_an_array_is_seen_at_its_time(client):
    [seen] = client.tokenize("", Media(np.tile(NOISE, (12, 1, 1, 1)), fps=10)).media
    assert seen.timestamps_s == pytest.approx([number / 10 for number in range(36)])


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"content": "Hi"}, "has no role"),
        ({"role": "user", "contents": "Hi"}, "Did you mean content"),
        (user({"type": "input_audio"}), r"content\[0\] has the type 'input_audio'"),
        (user({"type": "text", "text": b"Hi"}), "must be a string"),
        (user({"type": "image_url", "image_url": {}}), "must have one image_url"),
        (user({"type": "file", "file": {"file_id": "file-1"}}), "only the HTTP API"),
        (user(image(scene(), detial="low")), "Did you mean detail"),
        (user({"type": "image_url", "image_url": {"url": __file__}}), "pathlib.Path"),
        (user({"type": "video", "video": [__file__]}), "pathlib.Path"),
        (user({"type": "image_url", "image_url": "data:;base64,@@@@"}), "not valid base64"),
        (user(NOISE / 255), "frame 1 of 3: .* uint8, not float64"),
        (user(NOISE[0].reshape(20, 18, 5)), r"shape \(20, 18, 5\)"),
        (user(NOISE[0, :0]), r"shape \(0, 30, 3\)"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_mistake_is_named(message, words):
    with pytest.raises(tandem.InvalidRequest, match=words):
        Request([message], (), {})
