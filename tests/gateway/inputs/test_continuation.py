"""continue_final_message, add_generation_prompt, and the switches for thinking."""

import pytest

from tandem_core.errors import InvalidRequest
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.template import ChatTemplate
from tandem_core.text.tokenizer import Tokenizer
from tandem_gateway.inputs.prompt import PromptBuilder
from tests.support.messages import assistant, image, scene, user
from tests.support.models.thinking_model import ANSWER, THOUGHT

HI = user("Hi")
CONTINUED = {"continue_final_message": True, "ignore_eos": False, "max_tokens": 64}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(Checkpoint(tiny))


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"continue_final_message": True}, "Assistant: It is <image> "),
        ({"continue_final_message": True, "add_generation_prompt": False}, "It is <image> "),
        ({"add_generation_prompt": False}, "Assistant: It is <image> <end_of_utterance>\n"),
        ({"add_generation_prompt": True}, "<end_of_utterance>\nAssistant:"),
    ],
)
def test_the_prompt_ends_where_the_request_says(server, tokenizer, fields, ending):
    reply = server.ask(user(image(scene(1), detail="low")), assistant("It is <image> "), **fields)
    prompt = reply["prompt_token_ids"]
    assert tokenizer.decode(prompt, skip_special_tokens=False).endswith(ending)
    assert prompt.count(tokenizer.markers["<image>"]) == reply["media"][0]["tokens"]


def test_a_continuation_keeps_its_first_space(server, tokenizer):
    fields = {"logit_bias": {tokenizer.encode(" ")[0]: 100}, "max_tokens": 1}
    assert server.ask(HI, assistant("It"), **fields).text == ""
    assert server.ask(HI, assistant("It"), **CONTINUED | fields).text == " "


def test_a_thinking_model_continues_its_answer_or_its_reasoning(thinker):
    answer = thinker.ask(HI, assistant(ANSWER[:2]), **CONTINUED).choice["message"]
    assert answer == {"role": "assistant", "content": ANSWER[2:]}
    begun, space, rest = THOUGHT.partition(" ")
    reply = thinker.ask(HI, assistant("") | {"reasoning": begun}, **CONTINUED)
    assert (reply.choice["message"]["reasoning"], reply.text) == (space + rest, ANSWER)


def test_what_cannot_be_continued_is_refused(server, thinker):
    thought = assistant("") | {"reasoning": "Hm"}
    for each, last, fields, words in (
        (server, assistant("A"), {"add_generation_prompt": True}, "cannot both be true"),
        (server, thought, {}, "does not show the end of the last message"),
        (thinker, thought, {"guided_regex": "a"}, "cannot continue reasoning"),
    ):
        assert words in each.refusal(HI, last, **CONTINUED | fields)["message"]
    assert "never reads" in thinker.refusal(HI, add_generation_prompt=False)["message"]


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"enable_thinking": False}, ""),
        ({"reasoning_effort": "none"}, ""),
        ({"reasoning_effort": "low"}, THOUGHT),
        ({"include_reasoning": False}, ""),
    ],
)
def test_thinking_is_switched_by_other_servers_fields_and_has_both_names(thinker, fields, thought):
    with thinker.stream(HI, **fields, ignore_eos=False, return_token_ids=False) as chunks:
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for name in ("reasoning", "reasoning_content"):
        assert "".join(delta.get(name, "") for delta in deltas) == thought


@pytest.mark.parametrize("kwargs", ['{"enable_thinking": false}', '{"reasoning_effort": "none"}'])
def test_a_model_that_always_thinks_refuses_to_stop(tiny, tokenizer, kwargs):
    builder = PromptBuilder(ChatTemplate(Checkpoint(tiny)), tokenizer, thinks=True)
    assert builder.variables_of('{"enable_thinking": true}') == {}
    with pytest.raises(InvalidRequest, match="always thinks"):
        builder.variables_of(kwargs)
