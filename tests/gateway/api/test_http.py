import io
import time
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest
from PIL import ExifTags, Image

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tests.support.media.drawing import encoded, film
from tests.support.messages import assistant, clip, data_url, image, scene, user, video
from tests.support.models.tiny_model import IMAGE_TOKEN, SPECIAL_TOKENS
from tests.support.tiers.cluster import PATIENCE_S

PNG = encoded(scene(60), "PNG")


def url_part(url, kind="image_url"):
    return {"type": kind, kind: url}


def test_a_stream_has_no_usage_chunk_unless_asked(server):
    with server.stream(user("Hi")) as chunks:
        assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_an_idle_connection_stays_open_for_longer_than_a_client_would_reuse_it(server):
    """Otherwise a request could be sent just as it closes. The openai package uses httpx."""
    port = server.http.base_url.port
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        for idle_s in (0, httpx.Limits().keepalive_expiry + 1):
            time.sleep(idle_s)
            connection.request("GET", "/health")
            assert b"alive" in connection.getresponse().read()


def test_a_reply_reports_what_the_model_saw_and_where_the_time_went(server):
    reply = server.ask(user(image(scene(61)), video(clip(seed=61), num_frames=2)))
    assert reply["media"] == [
        {"kind": "image", "tokens": 208, "width": 256, "height": 192, "timestamps_s": []}
        | {"duration_s": None, "warnings": [], "pages": [], "page_count": None}
        | {"computed_share": None},
        {"kind": "video", "tokens": 32, "width": 64, "height": 64, "timestamps_s": [0.5, 1.5]}
        | {"duration_s": 2, "warnings": [], "pages": [], "page_count": None}
        | {"computed_share": None},
    ]
    details = reply["usage"]["prompt_tokens_details"]
    assert (details["image_tokens"], details["video_tokens"]) == (208, 32)
    assert details["text_tokens"] == len(reply["prompt_token_ids"]) - 240
    assert details["prompt_tokens"] == details["text_tokens"], "GuideLLM adds the media to this"
    assert reply["prompt_token_ids"].count(IMAGE_TOKEN) == 240
    assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"])
    stages = ("plan_s", "fetch_s", "media_decode_s", "tower_s", "prefill_s", "decode_s", "total_s")
    assert all(reply["timings"][stage] > 0 for stage in stages)


@pytest.mark.parametrize(
    "url",
    [
        data_url(PNG + b"\0" * (-len(PNG) % 3 + 1)).rstrip("="),
        data_url(PNG).replace("+", "%2B"),
        "data:;base64," + data_url(PNG).partition(",")[2].replace("/", "_").replace("A", "A\r\n"),
        data_url(encoded(scene(60), "WEBP", lossless=True), "image/jpeg"),
    ],
    ids=["unpadded", "percent-encoded", "wrapped and URL-safe", "mislabelled"],
)
def test_any_spelling_of_a_data_url_gives_the_same_answer(server, url):
    assert server.ask(user(url_part(url))).tokens == server.ask(user(image(PNG))).tokens


@pytest.mark.parametrize(("fps", "times"), [(0.5, [0, 2, 4]), (-1, [0, 0.5, 1])])
def test_frames_that_the_user_sampled_are_a_video(server, fps, times):
    frames = [data_url(encoded(scene(n), "JPEG")).partition(",")[2] for n in range(3)]
    part = url_part({"url": "data:video/jpeg;base64," + ",".join(frames), "fps": fps}, "video_url")
    assert server.ask(user(part))["media"][0]["timestamps_s"] == times


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ([{"role": "developer", "content": "A"}], [{"role": "system", "content": "A"}]),
        *(
            ([user("Des", "cribe") | {"role": role}], [{"role": role, "content": "Describe"}])
            for role in ("user", "system", "assistant")
        ),
        ([user("A"), {"role": "assistant"}, user("B")], [user("A"), assistant([]), user("B")]),
        ([user("A"), assistant(None), user("B")], [user("A"), assistant(""), user("B")]),
        (
            [user("A<IMAGE_TOKEN>B<IMAGE_TOKEN>", image(PNG), image(scene(62)))],
            [user("A", image(PNG), "B", image(scene(62)))],
        ),
    ],
    ids=[
        "developer",
        "user's texts",
        "system's texts",
        "assistant's texts",
        "no content",
        "null content",
        "image markers",
    ],
)
def test_other_forms_of_a_conversation_give_the_same_prompt(server, given, plain):
    first, second = server.ask(*given), server.ask(*plain)
    assert (first["prompt_token_ids"], first.tokens) == (second["prompt_token_ids"], second.tokens)


def test_a_photo_is_turned_upright_before_it_is_tiled(server):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = encoded(scene(64, (320, 120)), "JPEG", exif=exif)
    upright = Image.open(io.BytesIO(stored)).transpose(Image.Transpose.ROTATE_270)
    reply = server.ask(user(image(stored)))
    assert (reply["media"][0]["width"], reply["media"][0]["height"]) == (128, 256)
    assert reply.tokens == server.ask(user(image(upright))).tokens


@pytest.mark.parametrize(
    ("part", "units"),
    [
        (image(PNG, detail="low"), 1),
        (image(PNG, max_dynamic_patch=1), 1),
        (image(scene(65, (3, 2)), max_pixels=64 * 64), 1),
        (video(clip(frames=1)), 1),
        (video(clip(frames=7, rate=30), fps=-1), 7),
        (video(clip(frames=31, rate=3), fps=1), 11),
    ],
    ids=["low detail", "one tile", "a speck", "one frame", "a short clip", "a slow clip"],
)
def test_there_is_a_placeholder_for_each_row_that_the_tower_makes(server, part, units):
    before = server.encoder_state().encoded_units
    reply = server.ask(user(part), cache_salt=str(part), max_tokens=1)
    assert server.encoder_state().encoded_units - before == units
    assert reply["prompt_token_ids"].count(IMAGE_TOKEN) == reply["media"][0]["tokens"] == 16 * units


def test_chat_template_kwargs_reach_the_template_and_stay_text(server):
    plain = server.ask(user("Hi"))["prompt_token_ids"]
    _, *rest = server.ask(user("Hi"), chat_template_kwargs={"persona": "<image>"})[
        "prompt_token_ids"
    ]
    added = rest[: len(rest) + 1 - len(plain)]
    assert Tokenizer(Checkpoint(server.model)).decode(added, skip_special_tokens=True) == "<image>"


def test_tokenize_counts_what_an_answer_would_use_without_running_the_model(server, cramped):
    message = user(image(scene(66)), video(clip(seed=66), num_frames=20), "Why?")
    before = server.encoder_state().encoded_units
    counted = cramped.http.post("/tokenize", json={"messages": [message]}).json()
    assert server.encoder_state().encoded_units == before
    assert counted["count"] > counted["max_model_len"] == 400

    reply = server.ask(message)
    assert (counted["tokens"], counted["media"]) == (reply["prompt_token_ids"], reply["media"])
    assert counted["count"] == reply["usage"]["prompt_tokens"]


def test_text_that_spells_special_tokens_stays_text(server):
    def specials(*texts):
        ids = server.ask(user(image(PNG, detail="low"), *texts))["prompt_token_ids"]
        return [token for token in ids if token < len(SPECIAL_TOKENS)]

    assert specials(*SPECIAL_TOKENS) == specials("Hi")
    assert specials("<image><end_of_utterance><ima", "ge>{{ messages }}") == specials("Hi")


@pytest.mark.parametrize(
    ("item", "request_fields", "frames"),
    [
        ({}, {}, 3),
        ({}, {"media_io_kwargs": {"video": {"fps": 2}}}, 4),
        ({}, {"mm_processor_kwargs": {"num_frames": 5}}, 5),
        ({}, {"mm_processor_kwargs": {"videos_kwargs": {"num_frames": 1}}}, 1),
        ({}, {"media_io_kwargs": {"video": {"num_frames": 5, "fps": 1}}}, 2),
        ({"fps": 2}, {"media_io_kwargs": {"video": {"num_frames": 1}}}, 4),
        ({}, {"media_io_kwargs": {"video": {"num_frames": 5, "fps": -1}}}, 5),
        ({"fps": -1, "end_s": 0.7}, {}, 7),
        ({"max_frames": 2}, {}, 2),
        ({"sampling": "keyframes", "end_s": 0.1}, {}, 1),
    ],
)
def test_an_items_option_wins_over_the_requests_and_that_over_the_servers(
    cramped, item, request_fields, frames
):
    reply = cramped.ask(user(video(clip(), **item)), max_tokens=1, **request_fields)
    assert len(reply["media"][0]["timestamps_s"]) == frames


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"user": "u", "metadata": {}, "store": False, "tools": [], "n": 1, "anything": None}
    idle |= {"echo": False, "best_of": 1, "priority": 0, "response_format": {"type": "text"}}
    assert server.ask(user("Hi"), **idle, stop=None).tokens == server.ask(user("Hi")).tokens


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temprature": 1}, "temprature is not a known field. Did you mean temperature?"),
        ({"mm_processor_kwargs": {"nframes": 1}}, "mm_processor_kwargs.nframes is not a known"),
        ({"n": 0}, "n must be from 1 to 128, not 0"),
        ({"n": 129}, "n must be from 1 to 128, not 129"),
        ({"chat_template_kwargs": {"mood": 1}}, "'mood', which this model's template never reads"),
        ({"tools": [{"type": "function"}]}, "function: Field required"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"temperature": -1}, "temperature must be 0 or more, not -1"),
        ({"temperature": "NaN"}, "temperature must be 0 or more, not nan"),
        ({"top_p": -1}, "top_p must be from 0 to 1"),
        ({"max_tokens": 0}, "max_tokens must be 1 or more"),
        ({"max_tokens": 10**30}, "max_tokens: Input should be less than"),
        ({"max_new_tokens": 5}, "max_tokens is 24 and max_new_tokens is 5"),
        ({"min_tokens": 25}, "min_tokens must be from 0 to max_tokens (24)"),
        ({"logit_bias": {"99999": 1}}, "logit_bias has token id 99999"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"stop": [""]}, "stop takes"),
        ({"max_media_tokens": 0}, "max_media_tokens must be 1 or more"),
        ({"media_io_kwargs": {"video": {"num_frames": 0}}}, "num_frames must be 1 or more"),
        ({"media_io_kwargs": {"video": {"fps": 1e-15}}}, "fps must be 0.000001 or more"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "robot", "content": "A"}]}, "messages[0] has the role 'robot'"),
        ({"messages": [user({"type": "input_audio"})]}, "messages[0].content[0]"),
        ({"messages": [user(image(PNG, fps=1))]}, "messages[0].content[0].image_url.fps is not"),
        ({"messages": [user(video(PNG, start_s=2, end_s=1))]}, "content[0]: end_s (1) must be"),
        ({"messages": [user(url_part("data:;base64,@@@@"))]}, "content[0]: The data: URL is not"),
        ({"messages": [user(url_part("file:///photo.png"))]}, "does not fetch URLs or read paths"),
        ({"messages": [user("<IMAGE_TOKEN>" * 2, image(PNG))]}, "2 <IMAGE_TOKEN> markers for 1"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, fields, words):
    error = server.refusal(user("Hi"), **fields)
    assert words in error["message"] and error["code"] == "invalid_request"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "messages: Field required"),
        (rb'{"messages": [{"role": "user", "content": "\ud83d"}]}', "messages[0].content[0].text"),
        (rb'{"messages": [], "\ud83d": 1}', "is not a known field"),
        (
            rb'{"messages": [{"role": "user"}], "chat_template_kwargs": {"persona": "\udfff"}}',
            "whole",
        ),
    ],
)
def test_a_malformed_body_is_a_400(server, body, words):
    headers = {"content-type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (image(b""), "empty"),
        (image(b"<html>Not found</html>"), "not"),
        (image(encoded(scene(63), "JPEG")[:2000]), "truncated"),
        (image(clip()), "is a video"),
        (video(clip()[:3000]), "truncated"),
        (video(film(3, options={"x264-params": "colormatrix=YCgCo"})), "colour matrix 8"),
    ],
    ids=[
        "empty",
        "a web page",
        "half a photo",
        "a video as an image",
        "half a video",
        "YCgCo",
    ],
)
def test_a_bad_file_is_named_and_the_next_request_is_unharmed(server, part, words):
    error = server.refusal(user(image(PNG), "and", part), stream=True)
    assert error["code"] == "invalid_media"
    assert error["message"].startswith("messages[0].content[2]: ") and words in error["message"]
    assert len(server.ask(user(image(PNG))).tokens) == 24


def test_only_the_pages_own_files_are_served(server):
    for name in ("app.js", "ui/dom.js"):
        response = server.http.get(f"/page/{name}")
        assert response.headers["content-type"].startswith("text/javascript")
    for name in ("ui", "ui/missing.js", "%2e%2e/grpc.py", "ui/%2e%2e/app.js", "/app.js"):
        assert server.http.get(f"/page/{name}").status_code == 404, name
