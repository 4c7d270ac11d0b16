"""The official openai package, with nothing changed but its base URL."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.media.drawing import film, numbered
from tests.support.messages import data_url, image, scene, user
from tests.support.models.tiny_model import END_TOKEN, IMAGE_TOKEN, ROWS_PER_TILE

QUESTION = [user(image(scene(90), detail="low"), "What is this?")]
SAMPLED = {"temperature": 1, "seed": 3}


def create(api, messages=QUESTION, stream=False, **fields):
    extra = {"return_token_ids": True, "max_tokens": 30} | fields
    model = api.models.list().data[0].id
    return api.chat.completions.create(
        model=model, messages=messages, stream=stream, extra_body=extra
    )


def tokens(api, **fields):
    return create(api, **fields).choices[0].token_ids


def streamed(api, **fields):
    """For each choice: its text, tokens, logprobs and finish reasons."""
    choices = {}
    *chunks, totals = create(api, stream=True, stream_options={"include_usage": True}, **fields)
    for [choice] in (chunk.choices for chunk in chunks):
        is_first = choice.index not in choices
        assert (choice.delta.role == "assistant") == is_first
        so_far = choices.setdefault(choice.index, ["", [], [], []])
        assert not so_far[3], "nothing may follow a finish reason"
        so_far[0] += choice.delta.content or ""
        so_far[1] += choice.token_ids
        so_far[2] += choice.logprobs.content if choice.logprobs else []
        so_far[3] += filter(None, [choice.finish_reason])
    assert totals.choices == [] and chunks[0].media and chunks[-1].timings["total_s"] > 0
    return [choices[index] for index in range(len(choices))], totals.usage


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": True, "top_logprobs": 2},
        {"n": 3, "logprobs": True, "stop": ["e", "a"], **SAMPLED},
        {"n": 2, "response_format": {"type": "json_object"}, **SAMPLED},
    ],
    ids=["greedy", "logprobs", "n and stop", "JSON"],
)
def test_a_stream_adds_up_to_the_whole_answer(api, fields):
    whole = create(api, **fields)
    choices, usage = streamed(api, **fields)
    assert choices == [
        [
            c.message.content,
            c.token_ids,
            c.logprobs.content if c.logprobs else [],
            [c.finish_reason],
        ]
        for c in whole.choices
    ]
    assert usage.total_tokens == whole.usage.total_tokens
    assert usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)


@pytest.mark.parametrize(
    "narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 0}], ids=str
)
def test_each_way_of_keeping_only_the_likeliest_token_is_greedy(api, narrowing):
    assert tokens(api, **SAMPLED | narrowing) == tokens(api) != tokens(api, **SAMPLED)


def test_a_seed_repeats_and_no_seed_does_not(api):
    assert tokens(api, **SAMPLED) == tokens(api, **SAMPLED) != tokens(api, temperature=1, seed=4)
    assert tokens(api, temperature=1, min_tokens=30) != tokens(api, temperature=1, min_tokens=30)


@pytest.mark.parametrize(
    "penalty",
    [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}],
    ids=str,
)
def test_each_penalty_makes_the_answer_repeat_itself_less(api, penalty):
    long = {"max_tokens": 100, "ignore_eos": True}
    assert len(set(tokens(api, **long, **penalty))) > len(set(tokens(api, **long)))


@pytest.mark.parametrize(
    ("fields", "count", "reason"),
    [
        ({}, 1, "stop"),
        ({"min_tokens": 5}, 6, "stop"),
        ({"min_new_tokens": 2}, 3, "stop"),
        ({"ignore_eos": True}, 30, "length"),
        ({"ignore_eos": True, "max_tokens": None, "max_completion_tokens": 4}, 4, "length"),
        ({"ignore_eos": True, "max_tokens": None, "max_new_tokens": 3}, 3, "length"),
        ({"ignore_eos": True, "stop_token_ids": [END_TOKEN]}, 1, "stop"),
    ],
)
def test_the_length_of_an_answer_that_is_biased_to_end_at_once(api, fields, count, reason):
    [choice] = create(api, logit_bias={END_TOKEN: 100}, **fields).choices
    assert (len(choice.token_ids), choice.finish_reason) == (count, reason)


@pytest.mark.parametrize(("skip", "text"), [(None, ""), (True, ""), (False, "<image><image>")])
def test_special_tokens_are_shown_only_when_asked_for(api, skip, text):
    reply = create(api, logit_bias={IMAGE_TOKEN: 100}, max_tokens=2, skip_special_tokens=skip)
    assert reply.choices[0].message.content == text


def test_n_answers_differ_and_share_one_look_at_the_picture(api, server):
    before = server.encoder_state().encoded_units
    choices = create(api, n=4, cache_salt="n", min_tokens=30, **SAMPLED).choices
    assert server.encoder_state().encoded_units - before == 1
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    assert len({tuple(choice.token_ids) for choice in choices}) == 4
    assert choices[0].token_ids == tokens(api, min_tokens=30, **SAMPLED)


def in_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "caption", "schema": schema}}


def test_characters_whose_bytes_span_tokens_are_streamed_whole(api):
    [(text, token_ids, _, _)], _ = streamed(api, response_format=in_schema({"const": "图里🙂"}))
    assert text == '"图里🙂"' and len(token_ids) == 13


def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed(api):
    fields = {"response_format": in_schema({"const": "1x2x3x4"}), "stop": "x3x"}
    [(text, token_ids, _, reasons)], _ = streamed(api, **fields)
    assert (text, len(token_ids), reasons) == ('"1x2', 7, ["stop"])


def test_even_a_random_model_writes_only_what_the_schema_allows(api):
    properties = {
        "zone": {"enum": ["街", "shop"]},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "actions": {"type": "array", "items": {"type": "string", "maxLength": 5}, "maxItems": 3},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
    }
    schema = {"properties": properties, "required": list(properties)}
    schema |= {"type": "object", "additionalProperties": False}
    reply = create(api, response_format=in_schema(schema), n=12, max_tokens=400, **SAMPLED)
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(answer := json.loads(choice.message.content), schema)
        assert list(answer) == list(properties)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The package warns of its own types.
def test_parse_returns_a_pydantic_object_whose_message_can_be_sent_back(api):
    class Light(pydantic.BaseModel):
        colour: Literal["red", "green"]

    class Street(pydantic.BaseModel):
        busy: bool
        light: Light

    fields = {"model": api.models.list().data[0].id, "response_format": Street}
    message = api.chat.completions.parse(messages=QUESTION, **fields).choices[0].message
    assert message.parsed.light.colour in ("red", "green")
    assert create(api, [*QUESTION, message, user("And now?")]).choices[0].token_ids
    with pytest.raises(openai.LengthFinishReasonError):
        api.chat.completions.parse(messages=QUESTION, max_tokens=5, **fields)


CHAIN = {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(2900)}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": in_schema({"type": "strng"})}, "Invalid type: strng"),
        ({"response_format": in_schema({"uniqueItems": True})}, "uniqueItems"),
        ({"response_format": in_schema({"$ref": "#"})}, "nothing matches it"),
        ({"response_format": in_schema(CHAIN)}, "2900"),
        ({"response_format": in_schema({"const": "x" * 100_000})}, "over the limit of 100,000"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"response_format": {"type": "json_object"}, "min_tokens": 2}, "min_tokens cannot go"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos cannot go"),
        ({"functions": [{"name": "f"}]}, "Use tools"),
        ({"tool_choice": "required"}, "tools is empty"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused(api, fields, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(api, stream=stream, **fields)
    assert caught.value.code == "invalid_request"


def test_what_is_not_there_raises_not_found(api):
    [model] = api.models.list().data
    assert api.models.retrieve(model.id) == model
    for call, code in [
        (lambda: api.models.retrieve("gpt-4"), "model_not_found"),
        (lambda: create(api, model="gpt-4", stream=True), "model_not_found"),
        (lambda: api.files.retrieve("file-1"), "file_not_found"),
        (lambda: api.embeddings.create(model=model.id, input="Hi"), "invalid_request"),
    ]:
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.code == code


def test_fifty_frames_asked_for_twice_are_fifty_frames_twice(api, server):
    data = film([numbered(n, (896, 504)) for n in range(50)], rate=5, options={"preset": "fast"})
    part = {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}
    fields = {"media_io_kwargs": {"video": {"num_frames": 50}}}
    first, second = (create(api, [user("Describe.", part)], **fields) for _ in range(2))
    for reply in (first, second):
        assert reply.media[0]["timestamps_s"] == pytest.approx([n / 5 for n in range(50)])
        assert reply.usage.prompt_tokens_details.video_tokens == 50 * ROWS_PER_TILE
    assert first.usage.total_tokens == second.usage.total_tokens
    assert first.choices == second.choices
    assert server.http.get("/ready").is_success


def test_eight_frames_go_where_their_markers_are_one_tile_each(api):
    frames = [image(scene(n), max_dynamic_patch=1) for n in range(8)]

    def marked(count):
        text = "".join(f"Frame{n + 1}: <IMAGE_TOKEN>\n" for n in range(count))
        return [user(text + "Describe this video.", *frames)]

    def by_hand(order):
        parts = [part for n in range(8) for part in (f"Frame{n + 1}: ", frames[order[n]], "\n")]
        return create(api, [user(*parts, "Describe this video.")], top_k=1, logprobs=True)

    reply = create(api, marked(8), top_k=1, logprobs=True)
    assert [item["tokens"] for item in reply.media] == [ROWS_PER_TILE] * 8
    assert reply.prompt_token_ids == by_hand(range(8)).prompt_token_ids
    assert reply.choices == by_hand(range(8)).choices != by_hand([1, 0, *range(2, 8)]).choices
    with pytest.raises(openai.BadRequestError, match="7 <IMAGE_TOKEN> markers for 8 images"):
        create(api, marked(7))


def test_an_answer_that_cannot_fit_is_refused_and_without_max_tokens_fills_the_room(
    tiers, tiny, encoder
):
    server = tiers.server(tiny, encoder, max_model_len=2056)
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    bare = server.ask(user(image(scene()), "x"))["usage"]["prompt_tokens"]
    messages = [user(image(scene()), "x" * (1836 - bare))]
    with pytest.raises(openai.BadRequestError) as caught:
        create(api, messages, max_tokens=1024)
    assert caught.value.code == "context_length_exceeded"
    for words in ("1835 tokens", "max_tokens is 1024", "holds 2056", "lower max_tokens to 221"):
        assert words in caught.value.message
    assert len(tokens(api, messages=messages, max_tokens=None, ignore_eos=True)) == 221
    for tier in server.tiers[::2]:
        tier.stop()
