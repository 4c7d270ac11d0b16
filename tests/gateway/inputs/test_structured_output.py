"""Choices, regular expressions and schemas, under vLLM's and LMDeploy's names."""

import json
import re

import grpc
import pytest

from tandem_core.v1 import gateway_pb2 as pb
from tests.support.messages import assistant, user
from tests.support.models.thinking_model import THOUGHT

HI = user("Hi")
SAMPLED = {"ignore_eos": False, "max_tokens": 64, "temperature": 5, "seed": 1, "n": 8}
CHOICES = ["a.b", 'say "x"\\', "é/猫\n\x7f", " led", "<end_of_utterance>", "%ignore /./", ""]
DATE = r"^\d{2}/(Jan|Feb)\.\n?[^\W\d]$"
SCHEMA = {"enum": [{"n": 1}]}


def answers(server, *messages, **fields):
    choices = server.ask(*messages or [HI], **SAMPLED | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return {choice["message"]["content"] for choice in choices}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_choice_is_plain_text_and_comes_back_exactly(server, choice):
    assert answers(server, guided_choice=[choice], n=2) == {choice}


def test_the_model_picks_among_the_choices(server):
    picked = answers(server, structured_outputs={"choice": CHOICES})
    assert len(picked) > 1 and picked <= set(CHOICES)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": DATE},
        {"structured_outputs": {"regex": DATE}, "guided_regex": DATE},
        {"response_format": {"type": "regex_schema", "regex_schema": DATE}},
    ],
    ids=["guided_regex", "both names", "LMDeploy"],
)
def test_the_whole_answer_matches_a_regular_expression(server, fields):
    for text in answers(server, **fields):
        assert re.fullmatch(r"[0-9]{2}/(Jan|Feb)\.\n?.", text)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
    ],
)
def test_a_schema_is_taken_under_vllms_names(server, fields):
    assert answers(server, **fields, n=1) == {'{"n": 1}'}


def test_grpc_takes_choices(server):
    messages = [{"role": "user", "parts": [{"text": "Hi"}]}]
    completion = pb.Completion(messages=messages, choices=["only this"])
    events = list(server.gateway.Chat(iter([pb.ChatRequest(completion=completion)])))
    assert "".join(event.delta.text for event in events) == "only this"
    assert events[0].started.last_known_field >= pb.Completion.CHOICES_FIELD_NUMBER
    completion.regex = "a"
    with pytest.raises(grpc.RpcError, match="choices cannot go with regex"):
        list(server.gateway.Chat(iter([pb.ChatRequest(completion=completion)])))


def test_a_thinking_model_reasons_freely_before_its_choice(thinker):
    message = thinker.ask(HI, guided_choice=["yes"], ignore_eos=False, max_tokens=64).choice
    assert (message["message"]["reasoning"], message["message"]["content"]) == (THOUGHT, "yes")


def test_a_constraint_applies_to_the_new_text_of_a_continued_message(server, thinker):
    fields = {"continue_final_message": True, "guided_regex": r"\n [ab]"}
    for each in (server, thinker):
        assert answers(each, HI, assistant("It is"), **fields) <= {"\n a", "\n b"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_regex": "(a"}, "regex cannot be enforced"),
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"guided_regex": "a\\"}, "ends with a backslash"),
        ({"guided_regex": "a" * 10_001}, "characters in regex"),
        ({"guided_json": {"items": {"pattern": "a?" * 10_001}}}, "10,001 of the signs"),
        ({"guided_choice": []}, "guided_choice is empty"),
        ({"guided_choice": ["a"], "min_tokens": 2}, "min_tokens cannot go with choices"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_regex and guided_choice differ"),
        ({"guided_json": "{"}, "The JSON schema cannot be enforced"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "grammar is not supported"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused(server, fields, words):
    assert words in server.refusal(HI, ignore_eos=False, **fields)["message"]
