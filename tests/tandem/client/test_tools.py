"""The Python client makes the same tool calls as the HTTP API."""

import pytest

import tandem
from tandem import Message
from tests.gateway.tools.test_serving import CALLING, NAMED, TOOLS
from tests.support.messages import scene, user
from tests.support.models.tiny_model import END_TOKEN


@pytest.mark.parametrize("choice", ["required", NAMED])
def test_a_stream_s_calls_equal_those_over_http(server, client, choice):
    fields = CALLING | {"tool_choice": choice, "logit_bias": {END_TOKEN: -100}}
    stream = client.stream("Paint.", **fields)
    pieces = [piece for delta in stream for piece in delta.tool_calls]
    calls = stream.answer.tool_calls
    expected = server.ask(user("Paint."), **fields).choice["message"]["tool_calls"]
    assert [{"name": call.name, "arguments": call.arguments} for call in calls] == [
        call["function"] for call in expected
    ]
    assert [piece.id for piece in pieces if piece.id] == [call.id for call in calls]
    assert stream.answer.finish_reason == "tool_calls"


def test_calls_and_results_go_back_as_messages_or_dicts(client):
    call = tandem.ToolCall(id="a", name="paint", arguments='{"coats": 2}')
    as_objects = [
        Message("assistant", tool_calls=[call]),
        Message("tool", "Done.", scene(1), tool_call_id="a"),
    ]
    function = {"name": "paint", "arguments": {"coats": 2}}
    content = [{"type": "text", "text": "Done."}, {"type": "image", "image": scene(1)}]
    as_dicts = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "name": "paint", "content": content},
    ]
    without_call = [Message("assistant"), as_objects[1]]
    first, second, third = (
        client.tokenize([Message("user", "Paint."), *turns], tools=TOOLS, tool_choice="none")
        for turns in (as_objects, as_dicts, without_call)
    )
    assert first == second and first.count > third.count and len(first.media) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [print]},
        {"tools": [{"function": {"name": "f", "params": {}}}]},
        {"tool_choice": {"name": "paint"}},
        {"tool_choice": "any"},
    ],
)
def test_a_malformed_field_is_named(client, fields):
    with pytest.raises(tandem.InvalidRequest) as caught:
        client.ask("Hi", **{"tools": TOOLS} | fields)
    assert [caught.value.param] == list(fields)


def test_a_batch_job_refuses_tools(client, tmp_path):
    with pytest.raises(tandem.BatchError, match="no tool calls"):
        tandem.run_batch(client, tmp_path, tmp_path / "out.jsonl", tools=TOOLS)
