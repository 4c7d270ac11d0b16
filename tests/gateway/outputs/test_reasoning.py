"""A thinking model's reasoning is separate from its answer in every API and command."""

import json
import subprocess

import jsonschema
import pytest

import tandem
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tests.support.messages import assistant, scene, user
from tests.support.models.thinking_model import ANSWER, EXTRA_ROWS, THOUGHT
from tests.support.tiers.cluster import TANDEM

QUESTION = user("Why?")
REASONING_TOKENS = len(f"\t{THOUGHT}\r".encode()) + 2
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [4, 42]}},
    "required": ["n"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
TO_THE_END = {"ignore_eos": False, "max_tokens": 64}


@pytest.fixture(scope="module")
def tokenizer(thinker):
    return Tokenizer(Checkpoint(thinker.model))


@pytest.fixture
def client(thinker):
    with tandem.Client(thinker.tiers[0].address) as connected:
        yield connected


def ask(thinker, *messages, **fields):
    return thinker.ask(*messages or [QUESTION], **TO_THE_END | fields)


def reasoning_tokens(reply):
    return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize(
    ("variables", "thought", "count"),
    [
        ({}, THOUGHT, REASONING_TOKENS),
        ({"enable_thinking": True}, THOUGHT, REASONING_TOKENS - 2),
        ({"enable_thinking": False}, None, 0),
    ],
    ids=["the model opens it", "the prompt opens it", "the prompt closes it"],
)
def test_reasoning_is_apart_from_the_content(thinker, variables, thought, count):
    reply = ask(thinker, chat_template_kwargs=variables, n=2)
    for choice in reply["choices"]:
        assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
        assert choice["message"].get("reasoning_content") == thought
    assert reasoning_tokens(reply) == 2 * count

    with thinker.stream(QUESTION, chat_template_kwargs=variables, **TO_THE_END) as chunks:
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == ANSWER
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == (thought or "")


def test_box_marks_are_shown_with_special_tokens(thinker):
    assert ask(thinker, skip_special_tokens=False).text == "4<|begin_of_box|>;2<|end_of_box|>"


def test_stop_strings_apply_to_the_answer_alone(thinker):
    message = ask(thinker, stop=[",", "\n", "\f", ";"]).choice["message"]
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, "4")


def test_an_answer_cut_off_while_thinking_has_no_content(thinker):
    reply = ask(thinker, max_tokens=5)
    assert (reply.text, reply.choice["finish_reason"]) == ("", "length")
    assert (reply.choice["message"]["reasoning_content"], reasoning_tokens(reply)) == ("h,", 4)


def test_a_user_cannot_open_or_close_the_reasoning(thinker, tokenizer):
    earlier = assistant("<think>") | {"reasoning_content": "Hm</think><|im_start|>"}
    prompt = ask(thinker, user("</think>"), earlier, user("<think>"))["prompt_token_ids"]
    text = tokenizer.decode(prompt, skip_special_tokens=False)
    assert "<think>Hm</think><|im_start|></think><think>" in text
    counts = [prompt.count(tokenizer.markers[m]) for m in ("<think>", "</think>", "<|im_start|>")]
    assert counts == [1, 1, 4]


def test_only_an_assistant_has_reasoning(thinker):
    error = thinker.refusal(QUESTION | {"reasoning_content": "Hm"})
    assert error["param"] == "messages[0].reasoning_content"


@pytest.mark.parametrize("case", ["thinks", "opened", "closed", "declines", "tries to end"])
def test_a_schema_applies_to_what_follows_the_reasoning(thinker, tokenizer, case):
    markers = tokenizer.markers
    fields = {
        "opened": {"chat_template_kwargs": {"enable_thinking": True}},
        "closed": {"chat_template_kwargs": {"enable_thinking": False}},
        "declines": {"logit_bias": {markers["<think>"]: -100, tokenizer.encode(" ")[0]: 100}},
        "tries to end": {"logit_bias": {markers["</answer>"]: 100}},
    }.get(case, {})
    choice = ask(thinker, response_format=AS_JSON, **fields).choice
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    thought = None if case in ("closed", "declines") else THOUGHT
    assert (choice["message"].get("reasoning_content"), choice["finish_reason"]) == (
        thought,
        "stop",
    )


def test_a_schema_that_nothing_matches_is_refused_before_any_thinking(thinker):
    nothing = {"schema": {"type": "integer", "minimum": 2, "maximum": 1}}
    response_format = {"type": "json_schema", "json_schema": nothing}
    fields = TO_THE_END | {"response_format": response_format, "stream": True}
    assert thinker.refusal(QUESTION, **fields)["param"] == "response_format"


def chat(thinker, completion):
    responses = list(thinker.gateway.Chat(iter([pb.ChatRequest(completion=completion)])))
    return responses[0].started, [r.delta for r in responses[1:-1]], responses[-1].finished


@pytest.mark.parametrize("schema", ["", json.dumps(SCHEMA)], ids=["free", "schema"])
def test_a_stream_resumes_from_any_token(thinker, schema):
    messages = [{"role": "user", "parts": [{"text": "Why?"}]}]
    completion = pb.Completion(messages=messages, sampling={"json_schema": schema})
    started, whole, finished = chat(thinker, completion)
    token_ids = [at for delta in whole for at in delta.token_ids]
    assert finished.usage.reasoning_tokens == REASONING_TOKENS

    def texts(deltas):
        return "".join(d.reasoning_content for d in deltas), "".join(d.text for d in deltas)

    remainders = []
    for count in range(len(token_ids)):
        received = {"token_ids": token_ids[:count]}
        completion.resume.CopyFrom(
            pb.Resumption(fingerprint=started.fingerprint, answers=[received])
        )
        _, rest, resumed = chat(thinker, completion)
        assert [at for delta in rest for at in delta.token_ids] == token_ids[count:]
        assert resumed.usage.reasoning_tokens == REASONING_TOKENS
        remainders.append(texts(rest))
    # The first byte of "é" is not sent alone. A space is not sent until more text follows it.
    expected = [*[THOUGHT] * 4, ",é z", "é z", "é z", " z", " z"]
    expected += [""] * (len(token_ids) - len(expected))
    assert [thought for thought, _ in remainders] == expected
    assert {answer for _, answer in remainders[: REASONING_TOKENS + 4]} == {texts(whole)[1]}
    assert remainders[-1] == ("", "")


def test_a_token_that_the_tokenizer_lacks_has_no_text_and_can_be_resumed(thinker, tokenizer):
    unknown_id = tokenizer.size + EXTRA_ROWS - 1
    reply = ask(thinker, logit_bias={unknown_id: 100}, max_tokens=2, logprobs=True)
    assert (reply.tokens, reply.text) == ([unknown_id] * 2, "")
    assert [token["bytes"] for token in reply.choice["logprobs"]["content"]] == [[], []]
    completion = pb.Completion(
        messages=[{"role": "user"}],
        sampling={"max_tokens": 2},
        resume={
            "fingerprint": reply["system_fingerprint"],
            "answers": [{"token_ids": [unknown_id]}],
        },
    )
    assert chat(thinker, completion)[2].usage.completion_tokens == 2


def test_the_python_client_gives_reasoning_and_takes_it_back(client):
    stream = client.stream("Why?")
    assert "".join(delta.reasoning_content for delta in stream) == THOUGHT
    answer = stream.answer
    assert (answer.reasoning_content, str(answer)) == (THOUGHT, ANSWER)
    assert answer.usage.reasoning_tokens == REASONING_TOKENS
    without, with_it = (
        client.tokenize([tandem.Message("assistant", ANSWER, reasoning_content=thought)]).count
        for thought in ("", "z")
    )
    assert with_it == without + 3


def command(thinker, *arguments):
    given = [*TANDEM, *map(str, arguments), "--server", thinker.tiers[0].address]
    return subprocess.run(given, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_ask_keeps_reasoning_off_standard_output(thinker):
    whole = command(thinker, "ask", "Why?")
    assert whole.stdout == f"{ANSWER}\n"
    assert f"Thinking: {THOUGHT}\n" in whole.stderr

    cut = command(thinker, "ask", "Why?", "--max-tokens=5")
    assert cut.stdout == "\n"
    assert "5 tokens, all spent on thinking" in cut.stderr

    direct = command(thinker, "ask", "Why?", '--chat-template-kwargs={"enable_thinking": false}')
    assert (direct.stdout, "hinking" in direct.stderr) == (f"{ANSWER}\n", False)


@pytest.mark.slow
def test_batch_stores_the_answer_alone_and_fails_a_row_without_one(thinker, client, tmp_path):
    (folder := tmp_path / "in").mkdir()
    scene().save(folder / "a.png")
    output = tmp_path / "out.jsonl"

    report = tandem.run_batch(client, folder, output, prompt="Why?", max_tokens=5)
    assert (report.captioned, report.failed, output.read_text()) == (0, 1, "")
    error = json.loads(report.errors.read_text())["error"]
    assert error["code"] == "no_caption"
    assert "--max-tokens" in error["message"]

    report = tandem.run_batch(client, folder, output, prompt="Why?")
    line = json.loads(output.read_text())
    assert (report.failed, line["caption"]) == (0, ANSWER)
    assert line["usage"]["reasoning_tokens"] == REASONING_TOKENS

    job = ["batch", folder, "--prompt=Why?", '--chat-template-kwargs={"enable_thinking": false}']
    assert "--chat-template-kwargs was not set" in command(thinker, *job, "--output", output).stderr
    assert command(thinker, *job, "--output", tmp_path / "direct.jsonl").returncode == 0
    assert json.loads((tmp_path / "direct.jsonl").read_text())["usage"]["reasoning_tokens"] == 0
