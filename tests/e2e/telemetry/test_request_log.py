"""One line of JSON for each request."""

import queue
import re
from pathlib import Path

import pytest

from tandem_core.v1 import gateway_pb2 as pb
from tests.e2e.telemetry.callers import lines_of
from tests.support.messages import image, scene, user
from tests.support.patience import eventually
from tests.support.tiers.inner_calls import source_of


def peak_of(tier):
    status = Path(f"/proc/{tier.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def test_the_line_agrees_with_the_answer_and_with_the_system(traced, caller, salt):
    before = [peak_of(tier) for tier in traced.tiers]
    question = user(image(scene(910), detail="low"), 'Two\nlines\u2028and "quotes"}')
    response = caller.post(traced, question, cache_salt=salt)
    line, reply = caller.line(traced), response.json()

    assert reply["id"].endswith(line["id"]) and response.headers["x-request-id"] == line["id"]
    assert (line["outcome"], line["operation"], line["protocol"]) == ("ok", "chat", "http")
    assert line["prompt_tokens"] == reply["usage"]["prompt_tokens"] > line["image_tokens"] > 0
    assert line["completion_tokens"] == 24
    assert reply["timings"].items() <= line.items() and line["tower_s"] > 0
    assert line["tokens_per_s"] == pytest.approx(23 / line["decode_s"], rel=0.1)
    assert line["peak_memory_bytes"].keys() == {tier.name for tier in traced.tiers}
    for tier, least in zip(traced.tiers, before, strict=True):
        # The kernel counts pages in batches, so two readings can be a little out of order.
        assert 0.98 * least <= line["peak_memory_bytes"][tier.name] <= 1.02 * peak_of(tier)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stream": True, "n": 3}, {"outcome": "ok", "completion_tokens": 72}),
        ({"max_tokens": 1}, {"outcome": "ok", "completion_tokens": 1, "tokens_per_s": None}),
        ({"path": "/tokenize"}, {"outcome": "ok", "operation": "tokenize"}),
        ({"max_tokens": 10**6}, {"outcome": "context_length_exceeded"}),
        ({"temperature": "warm"}, {"outcome": "invalid_request", "prompt_tokens": 0}),
    ],
)
def test_every_kind_of_ending_has_one_line(traced, caller, fields, expected):
    caller.post(traced, user("Hi"), **fields)

    assert expected.items() <= caller.line(traced).items()


def test_a_stop_string_is_an_ending_like_any_other(traced, caller):
    text = traced.ask(user("Hi"), temperature=0).text
    reply = caller.post(traced, user("Hi"), temperature=0, stop=[text[4:8]], max_tokens=300).json()
    line = caller.line(traced)

    assert (line["outcome"], reply["choices"][0]["finish_reason"]) == ("ok", "stop")
    assert line["completion_tokens"] == reply["usage"]["completion_tokens"]
    assert "decoder" in line["peak_memory_bytes"]


def test_without_a_collector_the_line_still_has_the_callers_trace(server, caller):
    caller.post(server, user("Hi"))

    assert caller.line(server)["outcome"] == "ok"


def test_probes_and_scrapes_have_no_line(traced, caller):
    caller.post(traced, user("Hi"))
    first = caller.line(traced)
    for path in ("/health", "/ready", "/metrics", "/v1/models"):
        assert traced.http.get(path).is_success
    (last := type(caller)()).post(traced, user("Hi"))

    assert [first, last.line(traced)] == lines_of(traced)[-2:]


def test_a_grpc_client_that_goes_away_in_an_upload_is_logged_as_cancelled(traced):
    message = {"role": "user", "parts": [{"media": {"source": source_of(b"never sent")}}]}
    # gRPC reports the stream's end and the cancellation in either order, so this is repeated.
    before, count = len(lines_of(traced)), 20
    for _ in range(count):
        outgoing = queue.SimpleQueue()
        outgoing.put(pb.ChatRequest(completion={"messages": [message]}))
        call = traced.gateway.Chat(iter(outgoing.get, None))
        assert next(call).HasField("upload")
        call.cancel()
        outgoing.put(None)
    eventually(lambda: len(lines_of(traced)) >= before + count)
    assert [line["outcome"] for line in lines_of(traced)[before:]] == ["cancelled"] * count
