"""Tool calls through real tiers. A bias stands in for a model that knows when to call."""

import json
from functools import partial

import jsonschema
import pytest

from tandem_core.api import reports
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.sampling_pb2 import FINISH_REASON_TOOL_CALLS
from tests.support.messages import image, scene, tool, user
from tests.support.models import tiny as families
from tests.support.models.thinking_model import THOUGHT
from tests.support.models.tiny_model import END_TOKEN

PAINT = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "vert é"]}, "coats": {"enum": [1, 2]}},
    "required": ["colour", "coats"],
}
TOOLS = [tool("paint", PAINT, description="Paints it."), tool("rest")]
NAMED = {"type": "function", "function": {"name": "paint"}}
QUESTION = user(image(scene(1)), "Paint this.")
CALLING = {"tools": TOOLS, "ignore_eos": False, "max_tokens": 400}
CALL = {"id": "a", "type": "function", "function": {"name": "rest", "arguments": ""}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": [image(scene(2))]}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint(tiny))


def calls_of(choice):
    return [each["function"] for each in choice["message"].get("tool_calls", ())]


def test_a_named_function_is_called_once_in_each_answer(server):
    fields = {"tool_choice": NAMED, "n": 3, "temperature": 1, "logprobs": True, "stop": ["colour"]}
    choices = server.ask(QUESTION, **CALLING | fields)["choices"]
    for choice in choices:
        [call] = calls_of(choice)
        assert (call["name"], choice["finish_reason"]) == ("paint", "tool_calls")
        jsonschema.validate(json.loads(call["arguments"]), PAINT)
        assert choice["message"]["content"] is None
        assert len(choice["logprobs"]["content"]) == len(choice["token_ids"])
    assert len({choice["message"]["tool_calls"][0]["id"] for choice in choices}) == 3


def test_the_openai_package_joins_a_stream_of_several_calls(server, api):
    fields = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {END_TOKEN: -100}}
    with api.chat.completions.stream(model="", messages=[QUESTION], **fields) as stream:
        choice = stream.get_final_completion().choices[0]
    streamed = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls]
    whole = calls_of(server.ask(QUESTION, **CALLING | fields).choice)
    assert streamed == [(each["name"], each["arguments"]) for each in whole]
    assert (len(streamed), choice.finish_reason) == (4, "tool_calls")
    assert server.post(QUESTION, choice.message.model_dump(), RESULT).is_success
    single = server.ask(QUESTION, **CALLING | fields, parallel_tool_calls=False)
    assert len(calls_of(single.choice)) == 1


def test_auto_gives_text_or_holds_a_call_to_its_schema(server, tokenizer):
    [brace], [letter] = tokenizer.encode("{"), tokenizer.encode("x")
    called = server.ask(QUESTION, **CALLING, logit_bias={brace: 100}).choice
    assert called["finish_reason"] == "tool_calls"
    spoken = server.ask(QUESTION, **CALLING | {"max_tokens": 3}, logit_bias={letter: 100})
    assert (spoken.text, calls_of(spoken.choice)) == ("xxx", [])
    for messages, choice in (([QUESTION], "none"), ([QUESTION, CALLED, RESULT], "auto")):
        fields = {"max_tokens": 2, "tool_choice": choice, "logit_bias": {brace: 100}}
        assert server.ask(*messages, **CALLING | fields).text == "{{"


def test_a_small_model_is_led_on_to_a_function_that_it_has_not_called(server):
    reply = server.ask(QUESTION, CALLED, RESULT, **CALLING, tool_choice="required")
    assert {call["name"] for call in calls_of(reply.choice)} == {"paint"}
    assert len(reply["media"]) == 2


def test_allowed_tools_narrows_the_choice(server):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "rest"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = server.ask(QUESTION, **CALLING, tool_choice=choice)
    assert calls_of(reply.choice) == [{"name": "rest", "arguments": "{}"}]


def test_every_api_warns_of_an_answer_that_reaches_the_limit_on_calls(server, client):
    fields = {"tool_choice": "required", "logit_bias": {END_TOKEN: -100}}
    body = {"messages": [user("Hi")], "tools": [tool("rest")], **fields}
    post = partial(server.http.post, "/v1/chat/completions")
    [warning] = post(json=body).json()["choices"][0]["warnings"]
    assert "it has 4 calls" in warning
    assert post(json=body | {"stream": True}).text.count(warning) == 1
    assert client.ask("Hi", tools=[tool("rest")], **fields).warnings == (warning,)
    responses = {"input": "Hi", "tools": [{"type": "function", "name": "rest"}], **fields}
    assert server.http.post("/v1/responses", json=responses).json()["warnings"] == [warning]
    assert "warnings" not in post(json=body | {"parallel_tool_calls": False}).text


def test_max_tokens_cuts_a_call(server):
    whole = server.ask(QUESTION, **CALLING, tool_choice=NAMED)
    cut = server.ask(QUESTION, **CALLING | {"max_tokens": len(whole.tokens) - 8}, tool_choice=NAMED)
    assert cut.choice["finish_reason"] == "length"
    assert calls_of(whole.choice)[0]["arguments"].startswith(calls_of(cut.choice)[0]["arguments"])


def test_tokenize_counts_the_tools(server):
    body = {"messages": [QUESTION], "tools": TOOLS}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    assert tokens == server.ask(QUESTION, **CALLING | {"max_tokens": 1})["prompt_token_ids"]
    assert len(tokens) > len(server.ask(QUESTION, max_tokens=1)["prompt_token_ids"])


def test_reasoning_comes_before_a_call(thinker):
    choice = thinker.ask(user("Why?"), **CALLING, tool_choice=NAMED).choice
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (THOUGHT, None)
    jsonschema.validate(json.loads(calls_of(choice)[0]["arguments"]), PAINT)


def test_another_gateway_continues_a_call_from_any_token(server):
    completion = pb.Completion(
        messages=[{"role": "user", "parts": [{"text": "Paint."}]}],
        tools=[{"name": "paint", "parameters": json.dumps(PAINT)}],
        tool_choice={"mode": "required", "names": ["paint"]},
    )

    def chat():
        started, *deltas, end = server.gateway.Chat(iter([pb.ChatRequest(completion=completion)]))
        assert end.finished.finish_reason == FINISH_REASON_TOOL_CALLS
        calls = []
        reports.add_tool_calls(calls, [each for event in deltas for each in event.delta.tool_calls])
        return started.started, [at for event in deltas for at in event.delta.token_ids], calls

    started, token_ids, [whole] = chat()
    completion.resume.seed, completion.resume.fingerprint = started.seed, started.fingerprint
    received = completion.resume.answers.add(token_ids=token_ids[:-8])
    _, rest, [ending] = chat()
    assert (rest, ending.id, ending.name) == (token_ids[-8:], "", "")
    assert ending.arguments and whole.arguments.endswith(ending.arguments)
    received.token_ids[:], received.finish_reason = token_ids, FINISH_REASON_TOOL_CALLS
    assert chat()[1:] == ([], [])


def without_grammars(*, is_hidden=False):
    """Makes a forked decoder behave as an earlier release."""
    from tandem_decoder.service.servicer import DecoderService

    describe, generate = DecoderService.DescribeDecoder, DecoderService.Generate

    async def DescribeDecoder(self, message, context):
        description = await describe(self, message, context)
        description.takes_grammars = is_hidden
        return description

    async def Generate(self, message, context):
        message.ClearField("grammar")
        await generate(self, message, context)

    DecoderService.DescribeDecoder, DecoderService.Generate = DescribeDecoder, Generate


def test_an_earlier_decoder_gets_no_calls(tiers, server):
    _, encoder, new = server.tiers
    old = tiers.start("decoder", server.model, encoder=encoder.address, prepare=without_grammars)
    mixed = tiers.before(server.model, encoder, [old, new])
    for number in range(8):
        choice = mixed.ask(user(f"Paint {number}."), **CALLING, tool_choice=NAMED).choice
        assert choice["finish_reason"] == "tool_calls"
    only_old = tiers.before(server.model, encoder, [old])
    assert "earlier release" in only_old.refusal(QUESTION, status=503, **CALLING)["message"]
    assert only_old.post(QUESTION, **CALLING, tool_choice="none").is_success


def test_an_earlier_decoder_that_took_a_new_one_s_address_refuses(tiers, server):
    prepare, encoder = partial(without_grammars, is_hidden=True), server.tiers[1]
    old = tiers.start("decoder", server.model, encoder=encoder.address, prepare=prepare)
    assert tiers.before(server.model, encoder, [old]).refusal(user("Hi"), **CALLING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v", "glm4v_moe", "internlm2"]
)
def test_every_family_makes_a_named_call_after_a_result(tiers, tmp_path, name):
    model = families.write(name, tmp_path)
    family = tiers.server(model, tiers.start("encoder", model, media_workers=1))
    markers = Tokenizer(Checkpoint(model)).markers
    fields = {"tool_choice": NAMED, "logit_bias": {markers.get("</think>", 0): 100}}
    [call] = calls_of(family.ask(user("Hi"), CALLED, RESULT, **CALLING | fields).choice)
    jsonschema.validate(json.loads(call["arguments"]), PAINT)
    if start := markers.get("<tool_call>"):
        fields = {"tool_choice": "none", "logit_bias": {start: 100}, "max_tokens": 3}
        assert start not in family.ask(user("Hi"), **CALLING | fields).tokens


def with_arguments(text):
    call = CALL | {"function": {"name": "rest", "arguments": text}}
    return {"messages": [user("Hi"), CALLED | {"tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [tool("a"), tool("a")]}, "Two tools have the name 'a'"),
        ({"tools": [tool('a"')]}, "tools[0].function.name must have"),
        ({"tools": [tool("a", {"type": "array"})]}, 'must have the type "object"'),
        ({"tools": [tool("a", {"title": "\ud800"})]}, "parameters is not valid JSON"),
        ({"tools": [tool("a", {"properties": {"b": {"type": 1}}})]}, "tools cannot be enforced"),
        ({"tools": [tool("a", {"properties": 1, "required": 2})]}, "tools cannot be enforced"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [tool("a")] * 513}, "513 tools"),
        ({"tools": [tool("a", {"title": "x" * 100_000})]}, "characters in a tool's parameters"),
        ({"tool_choice": {"function": {"name": "pain"}}}, "not in tools. Did you mean"),
        (
            {"tools": [tool(name, {"patternProperties": {"a" * 60_000: {}}}) for name in "ab"]},
            "120,000 characters in patterns",
        ),
        ({"tools": [tool("a", {"not": {"required": ["b"]}}, strict=True)]}, "cannot be enforced"),
        ({"tool_choice": "any"}, "tool_choice: Input should be"),
        ({"ignore_eos": True}, "ignore_eos cannot go with tools"),
        ({"messages": [user("Hi") | {"tool_calls": [CALL]}]}, "messages[0] has tool_calls"),
        ({"messages": [CALLED | {"tool_calls": [CALL] * 10_001}]}, "10,001 tool calls"),
        (with_arguments("{"), "messages[1].tool_calls[0].function.arguments is not valid JSON"),
        (with_arguments("[]"), "must be a JSON object"),
        (with_arguments("[" * 129), "129 levels of nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(server, fields, words):
    body = json.dumps({"messages": [user("Hi")], "tools": TOOLS} | fields)
    headers = {"content-type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
