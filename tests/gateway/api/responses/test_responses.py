"""/v1/responses gives what a chat request gives, in the types of the openai package."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tandem_gateway.auth import ApiKeys
from tandem_gateway.inputs import limits
from tests.support.media.documents import document
from tests.support.media.drawing import encoded
from tests.support.messages import assistant, data_url, image, scene, user
from tests.support.metrics import value_of
from tests.support.models.thinking_model import ANSWER, THOUGHT
from tests.support.patience import eventually
from tests.support.tiers.cues import holding

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PNG = encoded(scene(80), "PNG")
SHORT = {"max_output_tokens": 24, "ignore_eos": True}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def checked(lines):
    """Yields a stream's events, each with its type's fields, its name and its number."""
    lines = filter(None, lines)
    for number, name in enumerate(lines):
        event = EVENT.validate_json(next(lines).removeprefix("data: "), strict=True)
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
        yield event


def streamed(server, **body):
    with server.http.stream("POST", "/v1/responses", json=body | {"stream": True}) as response:
        assert response.is_success, response.read()
        return list(checked(response.iter_lines()))


def created(server, **body):
    response = server.http.post("/v1/responses", json=body)
    assert response.is_success, response.text
    return Response.model_validate_json(response.text, strict=True)


def joined(events, name):
    return "".join(event.delta for event in events if event.type == f"response.{name}.delta")


def test_a_response_has_the_answer_and_the_usage_of_the_same_chat(server):
    parts = (
        {"type": "input_text", "text": "Hi"},
        {"type": "input_image", "image_url": data_url(PNG)},
    )
    body = {"instructions": "Be brief.", "input": asking(*parts), "top_logprobs": 2, **SHORT}
    system = {"role": "system", "content": "Be brief."}
    chat = server.ask(system, user("Hi", image(PNG)), logprobs=True, top_logprobs=2)
    events = streamed(server, **body)
    for response in (created(server, **body), events[-1].response):
        assert (response.output_text, response.media) == (chat.text, chat["media"])
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
        details = response.usage.input_tokens_details
        assert 0 < details.text_tokens == response.usage.input_tokens - details.image_tokens
        assert response.usage.output_tokens == 24
        logprobs = [each.model_dump() for each in response.output[0].content[0].logprobs]
        assert logprobs == chat.choice["logprobs"]["content"]
    assert (joined(events, "output_text"), events[-1].type) == (chat.text, "response.incomplete")


def test_files_come_by_id_or_inline_and_a_long_one_is_not_counted_as_text(server, api):
    photo = api.files.create(file=PNG, purpose="vision").id
    pdf = data_url(document([scene(1), scene(2)]))
    parts = [
        {"type": "input_image", "file_id": photo, "image_url": None, "detail": "low"},
        {"type": "input_file", "file_data": pdf, "filename": "two.pdf"},
        {"type": "input_file", "file_url": pdf, "pages": 2},
        {"type": "input_image", "image_url": data_url(PNG + bytes(limits.MAX_TEXT))},
    ]
    response = api.responses.create(model="", input=asking(*parts), max_output_tokens=1)
    assert [item["pages"] for item in response.media] == [[], [1, 2], [2], []]
    assert [response.media[at]["tokens"] for at in (0, 3)] == [16, 208]


class Verdict(pydantic.BaseModel):
    seen: Literal["cat", "dog"]


def test_the_package_parses_and_streams_and_its_output_can_be_sent_back(server, api):
    parsed = api.responses.parse(model="", input="Hi", text_format=Verdict)
    assert parsed.status == "completed" and isinstance(parsed.output_parsed, Verdict)
    with api.responses.stream(model="", input="Hi", text_format=Verdict) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed

    items = [*asking("Hi"), *parsed.output, *asking("And?")]
    later = api.responses.create(model="", input=items, extra_body=SHORT)
    chat = server.ask(user("Hi"), assistant(parsed.output_text), user("And?"))
    assert later.output_text == chat.text
    assert later.usage.input_tokens == chat["usage"]["prompt_tokens"]


def test_reasoning_is_an_item_of_its_own_and_goes_back_to_the_template(thinker):
    events = streamed(thinker, input="Why?")
    names = [event.type.removeprefix("response.") for event in events if "delta" not in event.type]
    opened, closed = (
        ["output_item.added", "content_part.added"],
        ["content_part.done", "output_item.done"],
    )
    assert names == [
        *("created", "in_progress"),
        *(*opened, "reasoning_text.done", *closed),
        *(*opened, "output_text.done", *closed),
        "completed",
    ]
    assert (joined(events, "reasoning_text"), joined(events, "output_text")) == (THOUGHT, ANSWER)
    response = events[-1].response
    assert response.output[0].content[0].text == THOUGHT
    assert response.usage.output_tokens_details.reasoning_tokens > len(THOUGHT)

    items = [*asking("Why?"), *(item.model_dump() for item in response.output), *asking("And?")]
    later = created(thinker, input=items, reasoning={"effort": "none", "summary": "auto"})
    earlier = assistant(ANSWER) | {"reasoning": THOUGHT}
    chat = thinker.ask(user("Why?"), earlier, user("And?"), enable_thinking=False)
    assert later.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert [item.type for item in later.output] == ["message"]


def test_a_function_is_called_and_its_result_may_hold_an_image(server, api):
    tool = {"type": "function", "name": "note", "parameters": Verdict.model_json_schema()}
    body = {"input": "Hi", "tools": [tool], "tool_choice": {"type": "function", "name": "note"}}
    events = streamed(server, **body)
    [call] = events[-1].response.output
    assert (call.name, call.status, events[-1].type) == ("note", "completed", "response.completed")
    assert joined(events, "function_call_arguments") == call.arguments

    typed = body | {"tools": [openai.pydantic_function_tool(Verdict, name="note")]}
    with api.responses.stream(model="", **typed) as stream:
        [parsed] = stream.get_final_response().output
    assert isinstance(parsed.parsed_arguments, Verdict)

    seen = [{"type": "input_image", "image_url": data_url(PNG), "detail": "auto"}]
    result = {"type": "function_call_output", "call_id": parsed.call_id, "output": seen}
    said = {"role": "assistant", "content": "Noted."}
    items = [*asking("Hi"), said, parsed, result]
    later = api.responses.create(model="", input=items, extra_body=SHORT)
    function = {"name": "note", "arguments": parsed.arguments}
    chat = server.ask(
        user("Hi"),
        said | {"tool_calls": [{"id": parsed.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": parsed.call_id, "content": [image(PNG)]},
    )
    assert (later.output_text, later.media) == (chat.text, chat["media"])
    assert later.usage.input_tokens == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation in input"),
        ({"conversation": "conv_1"}, "conversation", "whole conversation in input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "a stored item"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.name", "Field required"),
        ({"background": True}, "background", "stores no responses"),
        ({"input": []}, "input", "input is empty"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "must be one of message"),
        ({"input": [{}] * 10_001}, "messages", "over the limit of 10,000"),
        ({"input": asking({"type": "input_audio"})}, "input[0].content[0]", "input_audio"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "no built-in"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "must have a schema"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "lower max_output_tokens to"),
        (
            {"instructions": "A", "input": asking("B", image(b"<html>"))},
            None,
            "input[0].content[1]: ",
        ),
    ],
)
def test_a_refusal_names_the_requests_own_field(server, fields, param, words):
    response = server.http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]


def test_keys_limits_and_metrics_apply_and_a_broken_stream_says_so(tiers, server):
    flags = {"api_key": "key", "max_requests_per_key": 2, "drain_timeout": 0.1}
    guarded = tiers.gateway(server, **flags)
    gateway, http = guarded.tiers[0], guarded.http
    assert http.post("/v1/responses", json={"input": "Hi"}).status_code == 401
    http.headers["Authorization"] = "Bearer key"
    response = http.post("/v1/responses", json={"input": "Hi", **SHORT})
    assert response.json()["id"] == f"resp_{response.headers['x-request-id']}"
    eventually(lambda: value_of(gateway, "tandem_gateway_tokens_total", kind="completion") == 24)

    api = openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="key", max_retries=0)
    with holding(ApiKeys("key").authenticate(["Bearer key"]).private_salt("held")), api:
        body = {"input": "Hi", "stream": True, "cache_salt": "held", **SHORT}
        with http.stream("POST", "/v1/responses", json=body) as raw:
            by_package = api.responses.create(model="", input="Hi", stream=True, extra_body=body)
            assert http.post("/v1/responses", json={"input": "Hi"}).status_code == 429
            gateway.process.terminate()
            *_, error, failed = checked(raw.iter_lines())
        with pytest.raises(openai.APIError, match=error.message[:20]):
            list(by_package)
    assert (error.type, error.code, failed.response.status) == ("error", "unavailable", "failed")
