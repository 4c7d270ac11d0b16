"""In every format, the decoder's grammar and the gateway's parser agree."""

import asyncio
import datetime
import decimal
import enum
import json
import pathlib
import random
import shutil
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from tandem_core.api import reports
from tandem_core.errors import InvalidRequest
from tandem_core.model import tool_formats
from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Sampling
from tandem_decoder.sampling.grammar import Grammars
from tandem_gateway.inputs.tools.processor import ToolProcessor
from tandem_gateway.outputs.processor import OutputProcessor
from tests.support.models.tiny_model import END_TOKEN

TAGS = [f"<{end}{name}>" for name in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]


class Colour(enum.Enum):
    RED = "red"
    RED_BROWN = "red brown"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Sighting(pydantic.BaseModel):
    note: str
    colour: Colour
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: str | None = None
    shade: Colour | None = None
    code: str = pydantic.Field("ab", pattern="^[a-c]{2}$")
    day: datetime.date | None = None
    price: decimal.Decimal = decimal.Decimal(0)
    file: pathlib.Path | None = None
    box: tuple[int, float] = (0, 0)
    counts: dict[str, int] = {}
    is_sure: bool = True
    anything: Any = None


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"] = pydantic.Field([], max_length=1)


EITHER = {
    "properties": {"a": {"type": "boolean"}},
    "anyOf": [{"required": ["a"]}, {"properties": {"b": {"const": 1}}, "required": ["b"]}],
}
SCHEMAS = {
    "see": Sighting.model_json_schema(),
    "see_tree": Tree.model_json_schema(),
    "either": EITHER,
    "now": {},
}
AWKWARD = 'a "b" \\ } é🙂\n<tool_call> </arg_value\n</parameter'
ARGUMENTS = {
    "note": AWKWARD,
    "colour": "red brown",
    "pet": {"kind": "cat", "lives": 3},
    "place": None,
    "shade": "red",
    "box": [1, 2.5],
    "is_sure": False,
}


class Model:
    """A tokenizer and a format, with the decoder's grammars for them."""

    def __init__(self, tiny, folder, format, tags):
        for file in tiny.glob("*.j*"):
            shutil.copy(file, folder)
        first = Tokenizer(Checkpoint(folder)).size
        added = {at: {"content": tag, "special": False} for at, tag in enumerate(tags, first)}
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
        self.tokenizer = Tokenizer(Checkpoint(folder))
        self.format = format.with_marks(self.tokenizer.markers)
        self._grammars = Grammars(Checkpoint(folder), self.tokenizer.size)

    def begin(self, schemas=SCHEMAS, **fields):
        tools = [pb.Tool(name=name, parameters=json.dumps(each)) for name, each in schemas.items()]
        self.completion = pb.Completion(tools=tools, **fields)
        sampling = Sampling(stop_token_ids=[END_TOKEN])
        sampling.MergeFrom(self.completion.sampling)
        processor = ToolProcessor(self.format, self.tokenizer.markers.values(), None)
        self.tools = processor.check(self.completion, sampling)
        return asyncio.run(self._grammars.compile(self.tools.grammar, [], []))

    def tokens(self, text):
        """Only the format's own tags become markers."""
        return self.tokenizer.encode(self.format.without_marks(self.tokenizer.escape(text)))

    def parse(self, token_ids, reason=FINISH_REASON_STOP):
        """Returns the text, the calls and the finish reason. Each token comes in its own delta."""
        output = OutputProcessor(self.tokenizer, self.completion, calls=self.tools.syntax)
        text, calls = "", []
        for count, token_id in enumerate(token_ids, 1):
            output.process([token_id], delta := pb.Delta(), reason * (count == len(token_ids)))
            text += delta.text
            self.warnings = list(delta.warnings)
            reports.add_tool_calls(calls, delta.tool_calls)
            if output.finish_reason:
                break
        named = [(call.name, call.arguments) for call in calls]
        return text, named, reports.FINISH_REASONS[output.finish_reason]

    def answer(self, text, **fields):
        grammar, token_ids = self.begin(**fields), [*self.tokens(text), END_TOKEN]
        grammar.advance(token_ids[:-1])
        assert grammar.allowed()[END_TOKEN]
        return self.parse(token_ids)


@pytest.fixture(
    scope="module",
    params=["JSON", "JSON as text", "GLM_4_5", "GLM_4_5 as text", "QWEN_3_5", "BARE_JSON"],
)
def model(request, tiny, tmp_path_factory):
    name, *as_text = request.param.split()
    format = getattr(tool_formats, name)
    return Model(tiny, tmp_path_factory.mktemp("model"), format, [] if as_text else TAGS)


@pytest.fixture(scope="module")
def small_model(tiny, tmp_path_factory):
    return Model(tiny, tmp_path_factory.mktemp("model"), tool_formats.BARE_JSON, [])


def test_text_and_several_calls_come_apart(model):
    format = model.format
    calls = format.write("see", ARGUMENTS) + format.separator + format.write("now", {})
    expected = [("see", json.dumps(ARGUMENTS, ensure_ascii=False)), ("now", "{}")]
    assert model.answer(f"I <tool look.\n\n{calls}") == ("I <tool look.", expected, "tool_calls")
    assert model.answer(calls, stop=["red", "\n"]) == ("", expected, "tool_calls")
    assert model.answer(f"A red{calls}", stop=["red"]) == ("A ", [], "stop")
    assert model.answer("No call <tool \n") == ("No call <tool \n", [], "stop")
    with pytest.raises(InvalidRequest):
        model.answer(calls, parallel_tool_calls=False)
    with pytest.raises(InvalidRequest):
        model.answer(format.write("see", {"note": "The required colour is missing."}))


def test_text_may_have_markers_and_one_breaks_the_start_of_a_call(model):
    grammar, marker = model.begin(), model.tokenizer.markers["<global-img>"]
    token_ids = [*model.tokens("<tool"), marker, *model.tokens("_call>"), END_TOKEN]
    grammar.advance(token_ids[:-1])
    assert grammar.allowed()[END_TOKEN]
    assert model.parse(token_ids) == ("<tool_call>", [], "stop")


def test_a_cut_call_has_the_start_of_its_arguments(model):
    model.begin()
    token_ids = model.tokens(model.format.write("see", ARGUMENTS))
    whole = json.dumps(ARGUMENTS, ensure_ascii=False)
    for count in range(1, len(token_ids), 7):
        text, calls, reason = model.parse(token_ids[:count], FINISH_REASON_LENGTH)
        assert reason == "length" and all(whole.startswith(each) for _, each in calls)
        assert not text or model.format.start.startswith(text)
    # A token of stop_token_ids can end an answer anywhere.
    assert model.parse([*token_ids[:-20], END_TOKEN])[2] == "stop"


def test_a_resumed_answer_with_an_unknown_key_is_left_for_the_decoder_to_refuse(model):
    grammar, token_ids = model.begin(), model.tokens(model.format.write("see", {"other": 1}))
    assert model.parse([*token_ids, END_TOKEN])[1] == [("see", '{"other": 1}')]
    with pytest.raises(InvalidRequest):
        grammar.advance(token_ids)


def test_an_answer_is_a_call_or_matches_response_format(model):
    fields = {"sampling": {"json_schema": '{"type": "object"}'}}
    assert model.answer(model.format.write("now", {}), **fields)[1] == [("now", "{}")]
    if not model.format.for_small_model:
        text = '{"a": "<tool_call>"}'
        assert model.answer(text, **fields) == (text, [], "stop")


def test_whatever_the_grammar_allows_matches_the_schema(model):
    rng = random.Random(0)
    schemas = SCHEMAS | {"see_all": SCHEMAS["see"] | {"required": list(Sighting.model_fields)}}
    enders = ["\n</parameter>\n", "</arg_value>\n", '"', "}", "]", ", "]
    enders = [model.tokenizer.encode(text) for text in enders]
    for name in [*schemas, "see_all"]:
        grammar = model.begin(schemas, tool_choice={"mode": "required", "names": [name]})
        token_ids = []
        while END_TOKEN not in token_ids[-1:]:
            allowed = grammar.allowed()
            planned = rng.choice(enders) if rng.random() < 0.4 else []
            for token_id in planned or [int(rng.choice(allowed.nonzero()[0]))]:
                if not grammar.allowed()[token_id]:
                    break
                token_ids.append(token_id)
                grammar.advance([token_id] if token_id != END_TOKEN else [])
        text, [(called, arguments)], reason = model.parse(token_ids)
        assert (text, called, reason) == ("", name, "tool_calls")
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize(
    ("schema", "start", "loop"),
    [
        ({"type": "string"}, '"', "again "),
        ({"type": "integer"}, "1", "0"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "0.5", "0"),
        ({"type": "array"}, "[1", ", 1"),
        ({"type": "object"}, '{"', "key"),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, '{"a": 1', ', "a": 1'),
        ({}, '"', "again "),
    ],
)
def test_a_small_model_cannot_repeat_itself_without_end(small_model, schema, start, loop):
    model = small_model
    grammar = model.begin({"f": {"properties": {"x": schema}}})
    grammar.advance(model.tokens('{"name": "f", "arguments": {"x": ' + start + loop))
    with pytest.raises(InvalidRequest):
        grammar.advance(model.tokens(loop * 100))


def test_only_a_trained_model_that_writes_json_may_add_keys(model):
    grammar = model.begin({"f": {"properties": {"x": {"const": 1}}, "additionalProperties": True}})
    token_ids = model.tokens(model.format.write("f", {"x": 1, "y": 2}))
    is_refused = model.format.for_small_model or model.format.tags
    with pytest.raises(InvalidRequest) if is_refused else nullcontext():
        grammar.advance(token_ids)


@pytest.mark.parametrize(
    ("schema", "at_limit", "within", "words"),
    [
        ({"type": "string"}, "é" * 500, "é" * 499, "500 characters in a string"),
        ({"type": "array"}, [1] * 20, [1] * 19, "20 items in a list"),
        ({"type": "integer"}, -(10**14), 4006381333931, "15 digits"),
        ({"type": "number"}, 0.123456, 0.12345, "6 decimals"),
        ({"type": "object"}, {"k" * 40: 1}, {"k": 1}, "40 characters in a key"),
        ({"type": "object"}, dict.fromkeys(map(str, range(20))), {}, "20 keys"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_value_that_reaches_tandems_own_limit_has_a_warning(
    small_model, schema, at_limit, within, words
):
    def warnings(value):
        call = small_model.format.write("f", {"x": value})
        small_model.answer(call, schemas={"f": {"properties": {"x": schema}}})
        return small_model.warnings

    [warning] = warnings(at_limit)
    assert words in warning and not warnings(within)


def test_a_value_that_reaches_the_schemas_own_limit_has_no_warning(small_model):
    schemas = {"f": {"properties": {"x": {"type": "array", "maxItems": 20}}}}
    small_model.answer(small_model.format.write("f", {"x": [1] * 20}), schemas=schemas)
    assert not small_model.warnings


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


STRING = {"type": "string"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9]+\.)+[a-z]{2,}$"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        (STRING | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, True),
        ({"oneOf": [tagged("a"), tagged("b")]}, {"kind": "b"}, {"kind": "c"}),
        ({"oneOf": [STRING, {"type": "array"}]}, [], 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**53), 2**63),
        ({"type": "number", "maximum": 1.7976931348623157e308}, 1.5, True),
        ({"type": "object", "properties": {}, "required": None}, {}, []),
    ],
)
def test_schemas_that_libraries_write_are_enforced(small_model, schema, good, bad):
    schemas, write = {"f": {"properties": {"x": schema}}}, small_model.format.write
    for mode in ("auto", "required"):
        small_model.answer(write("f", {"x": good}), schemas=schemas, tool_choice={"mode": mode})
        assert not small_model.warnings
    with pytest.raises(InvalidRequest):
        small_model.answer(write("f", {"x": bad}), schemas=schemas)


def test_nested_maps_do_not_multiply_the_grammar(small_model):
    schema = STRING
    for _ in range(30):
        schema = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    small_model.begin({"f": {"properties": {"x": schema}}})
    assert len(small_model.tools.grammar.source) < 20 * len(json.dumps(schema))


def test_a_keyword_that_cannot_be_enforced_gets_a_warning_or_a_refusal(model):
    tags = {"type": "array", "items": STRING | {"pattern": "^(?=a)"}, "uniqueItems": True}
    schemas = {"now": {}, "set_tags": {"properties": {"tags": tags}}}
    model.answer(model.format.write("now", {}), schemas=schemas)
    assert not model.warnings
    model.answer(model.format.write("set_tags", {"tags": ["a"]}), schemas=schemas)
    [warning] = model.warnings
    assert warning.endswith("cannot enforce pattern, uniqueItems.")
    with pytest.raises(InvalidRequest, match=r"^tools cannot be .*set_tags.*uniqueItems\"\]$"):
        model.begin(schemas, tool_choice={"mode": "required"})
