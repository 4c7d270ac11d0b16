"""Every list and size in a request has a limit, on HTTP and on gRPC."""

import json

import pytest

from tandem_core.errors import InvalidRequest, MediaTooLarge
from tandem_core.v1 import gateway_pb2 as pb
from tests.support.messages import image, scene, user
from tests.support.tiers.connections import connect_to, unfinished_post
from tests.support.tiers.inner_calls import raising

HI = {"role": "user", "parts": [{"text": "Hi"}]}
DEEP = '{"persona": ' + "[" * 128 + "]" * 128 + "}"


def url(text):
    return {"type": "video_url", "video_url": text}


def with_media(*items):
    return {"messages": [{"role": "user", "parts": [{"media": item} for item in items]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{}] * 10_001}, "10,001 messages, over the limit of 10,000"),
        ({"messages": [{"content": [0] * 20_001}]}, "20,001 parts"),
        ({"messages": [user(*[url("a")] * 4097)]}, "over 4,096 media items"),
        (
            {"messages": [user(*[url("data:;base64," + "QQ%2C" * 33_000 + "QQ")] * 2)]},
            "65,536 frames",
        ),
        ({"messages": [user(url("http://" + "a" * 65_536))]}, "characters in a URL"),
        ({"messages": [user("é" * 8_000_001)] * 2}, "16,000,000 characters"),
        ({"messages": [{"role": "x" * 65_537}]}, "characters in role"),
        ({"messages": [user({"type": "x" * 10**6})]}, "does not match any of the expected tags"),
        ({"logit_bias": dict.fromkeys(range(32_769), "x")}, "32,769 tokens in logit_bias"),
        ({"stop_token_ids": [1] * 32_769}, "32,769 stop_token_ids"),
        ({"cache_salt": "x" * 65_537}, "characters in cache_salt"),
        ({"metadata": [0] * 200_001}, "over 200,000 fields and list items"),
        ({"chat_template_kwargs": {"persona": "x" * 10**6}}, "characters in chat_template_kwargs"),
        ({"chat_template_kwargs": json.loads(DEEP)}, "129 levels of nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_past_a_limit_gets_a_short_400(server, fields, words):
    message = server.refusal(user("Hi"), **fields)["message"]
    assert words in message and len(message) < 5000


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{}] * 10_001}, "10,001 messages"),
        ({"messages": [{"parts": [{}] * 20_001}]}, "20,001 parts"),
        (with_media(*[{"data": b"x"}] * 4097), "over 4,096 media items"),
        (with_media({"data": b"x", "frame_sizes": [0] * 65_537}), "65,536 frames"),
        (with_media({"data": b"x", "name": "x" * 65_537}), "a media item's name"),
        (with_media({"url": "x" * 65_537}), "characters in a URL"),
        ({"model": "x" * 16_000_001}, "16,000,000 characters"),
        ({"stop": [""] * 200_001}, "over 200,000 fields and list items"),
        ({"sampling": {"logit_bias": dict.fromkeys(range(32_769), 0)}}, "tokens in logit_bias"),
        ({"sampling": {"json_schema": DEEP}}, "129 levels of nesting in response_format"),
        ({"resume": {"answers": [{"token_ids": [1] * 1_000_001}]}}, "tokens in resume"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_message_past_a_limit_is_refused(server, fields, words):
    request = pb.ChatRequest(completion={"messages": [HI]} | fields)
    with raising((InvalidRequest, MediaTooLarge)) as caught:
        list(server.gateway.Chat(iter([request])))
    assert words in str(caught.value)


@pytest.mark.parametrize("data", [b"\x0a\x05ab", b"\x0a\xff\xff\x7f" + bytes(9000), b"\xff" * 9000])
def test_bytes_that_are_no_message_are_refused(server, data):
    chat = server.tiers[0].channel.stream_stream("/tandem.v1.Gateway/Chat")
    with raising(InvalidRequest) as caught:
        list(chat(iter([data])))
    assert "not a valid ChatRequest" in str(caught.value)


def test_a_huge_list_is_refused_before_the_rest_of_the_body_comes(server):
    with unfinished_post(server, 58_000_000) as connection:
        connection.sendall(b'{"messages": [' + b'{"role": "user", "content": ""},' * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_declared_size_past_the_limit_is_refused_before_any_of_the_body_comes(server):
    with unfinished_post(server, 280_000_000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("size", "status"), [(65_536, b"200"), (65_537, b"431")])
def test_headers_have_a_limit(server, size, status):
    start, end = b"GET /health HTTP/1.1\r\nCookie: ", b"\r\n\r\n"
    with connect_to(server) as connection:
        connection.sendall(start.ljust(size - len(end), b"x") + end)
        assert connection.recv(12) == b"HTTP/1.1 " + status


def test_a_large_body_gives_the_same_answer_however_its_writer_escapes_it(server):
    message = user(image(scene(67, (1200, 900))), 'A "quote", é and 😀. ' * 60)
    body = json.dumps({"messages": [message]}).replace("/", "\\/").replace("+", "\\u002B")
    headers = {"content-type": "application/json; charset=utf-8"}
    counted = server.http.post("/tokenize", content=body, headers=headers).json()
    assert counted["tokens"] == server.ask(message, max_tokens=1)["prompt_token_ids"]


def test_a_body_of_another_type_is_refused(server):
    body = json.dumps({"messages": [user("Hi")]})
    response = server.http.post("/tokenize", content=body, headers={"content-type": "text/plain"})
    assert response.status_code == 400 and "application/json" in response.text
