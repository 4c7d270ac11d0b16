"""SmolVLM2-256M through all three tiers, beside transformers."""

import json

import jsonschema
import pytest
import torch

from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tests.e2e.serving.checks import check_invariance, check_parity
from tests.support.messages import assistant, clip, image, scene, tool, user, video
from tests.support.models.reference import Reference
from tests.support.tiers.cluster import Tiers
from tests.support.tiers.inner_calls import generate_request, generated

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def model():
    return Checkpoint.find(DEFAULT_MODEL).folder


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="class")
def own_tiers(tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as tiers:
        yield tiers


@pytest.fixture(scope="class")
def exact(own_tiers, model):
    return own_tiers.server(
        model, own_tiers.start("encoder", model, dtype="float32"), dtype="float32"
    )


@pytest.fixture(scope="class")
def usual(own_tiers, model):
    return own_tiers.server(model, own_tiers.start("encoder", model))


class TestFloat32EqualsTransformers:
    def test_text(self, exact, reference):
        check_parity(exact, reference, user("List 3 facts on  1969:\n\n1. the Moon (月球)"))

    @pytest.mark.slow
    def test_one_image(self, exact, reference):
        reply = check_parity(exact, reference, user(image(scene(1, (896, 504))), "Describe this."))
        assert reply["media"][0]["tokens"] == 832

    def test_two_images(self, exact, reference):
        # One tile each, for time. Tiling is checked above, and for two images on the tiny model.
        wide = image(scene(2, (800, 190)), detail="low")
        tall = image(scene(3, (60, 300)), detail="low")
        check_parity(exact, reference, user("Compare ", wide, " with ", tall, "in detail."))

    @pytest.mark.slow
    def test_a_video_and_a_second_turn(self, exact, reference):
        first = user(video(clip(frames=90, rate=1), num_frames=3), "What happens?")
        reply = check_parity(exact, reference, first)
        second = check_parity(
            exact, reference, first, assistant(reply.text), user("Which colours?")
        )
        assert second.cached_tokens > reply["usage"]["prompt_tokens"] - 16


class TestDefaultPrecision:
    @pytest.mark.slow
    def test_it_agrees_with_float32_at_least_as_often_as_transformers_bf16(
        self, usual, reference, model
    ):
        rounded = Reference(model, torch.bfloat16)
        ours = theirs = total = 0
        for message in (
            user("Write a long story about a lighthouse."),
            user("Explain how a bicycle's gears work."),
            user("Give me a recipe for soup, step by step."),
            user(image(scene(5), detail="low"), "Describe this image in great detail."),
        ):
            inputs = reference.inputs_for([message])
            truth, _ = reference.generate(inputs, 80)
            total += len(truth)
            theirs += sum(map(int.__eq__, rounded.teacher_forced(inputs, truth), truth))
            with generate_request(usual, message) as request:
                for token in truth:
                    request.sampling.max_tokens = len(request.resume_token_ids) + 1
                    ours += generated(usual, request) == [token]
                    request.resume_token_ids.append(token)
        print(f"Of {total} tokens, Tandem agrees on {ours} and transformers' bf16 on {theirs}.")
        assert ours >= theirs

    @pytest.mark.slow
    def test_it_calls_a_tool_unforced_and_answers_from_the_result(self, usual):
        schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
        tools = [tool("get_weather", schema, description="Get the current weather in a city.")]
        fields = {"tools": tools, "ignore_eos": False, "max_tokens": 40}
        question = user("What is the weather in Paris?")
        message = usual.ask(question, **fields).choice["message"]
        [call] = message["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 25 degrees"}
        assert "25" in usual.ask(question, message, result, **fields).text

    @pytest.mark.slow
    def test_the_arguments_of_a_call_about_a_picture_end(self, usual):
        kinds = {"caption": {"type": "string"}, "score": {"type": "number"}}
        kinds["counts"] = {"type": "array", "items": {"type": "integer"}}
        schema = {"properties": kinds, "required": list(kinds)}
        fields = {"tools": [tool("save", schema)], "tool_choice": "required", "ignore_eos": False}
        question = user(image(scene(7), detail="low"), "Describe this in great detail.")
        choice = usual.ask(question, max_tokens=None, **fields).choice
        assert choice["finish_reason"] == "tool_calls"
        for call in choice["message"]["tool_calls"]:
            jsonschema.validate(json.loads(call["function"]["arguments"]), schema)

    def test_results_have_the_same_bits_whatever_else_the_decoder_is_doing(
        self, own_tiers, usual, model
    ):
        flags = {"max_model_len": 160, "kv_cache_gb": 0.0041, "max_num_batched_tokens": 13}
        cramped = own_tiers.server(model, usual.tiers[1], **flags)
        check_invariance(usual, cramped, user(image(scene(6), detail="low"), "Describe this."))
