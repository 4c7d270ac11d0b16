"""Quantised checkpoints and the 8-bit KV cache, through all three tiers."""

import pytest
import torch
from PIL import Image, ImageDraw
from torch.testing import assert_close

from tandem.verify.bounds import FLOAT32_BOUND
from tandem.verify.models import has_4_bit_layers
from tandem_core.model.checkpoint import DEFAULT_MODEL, Checkpoint
from tests.e2e.serving.checks import SCORED, check_invariance, top_logprobs
from tests.support.messages import image, scene, user
from tests.support.models import formats
from tests.support.models import tiny as tiny_families
from tests.support.models.awq import quantise
from tests.support.models.reference import Reference
from tests.support.tiers.cluster import Tiers

slow = pytest.mark.slow
# The 4-bit kernel rounds its inputs to 16 bits, so that is no float32 comparison.
FOUR_BIT_TOLERANCE = 0.01


@pytest.fixture
def own_tiers(tmp_path):
    with Tiers(tmp_path) as started:
        yield started


def check_against_twin(tiers, packed, twin, message, count, tolerance=FOUR_BIT_TOLERANCE):
    """The twin holds the same rounded weights as floats, and transformers runs it."""
    server = tiers.server(packed, tiers.start("encoder", packed, dtype="float32"), dtype="float32")
    reply = server.ask(message, max_tokens=count, **SCORED)
    reference = Reference(twin)
    tokens, logprobs = reference.generate(reference.inputs_for([message], reply), count)
    assert reply.tokens == tokens
    assert top_logprobs(reply) == pytest.approx(
        logprobs.topk(5).values.flatten().tolist(), abs=tolerance
    )
    return reply


@pytest.mark.parametrize(
    "family",
    ["qwen2_vl", *(pytest.param(f, marks=slow) for f in ("internlm2", "yi", "glm4v", "glm4v_moe"))],
)
def test_a_tiny_awq_model_matches_its_dequantised_twin(own_tiers, tmp_path, family):
    original = tiny_families.write(family, tmp_path / "original")
    packed = quantise(original, tmp_path / "awq", 32, twin=tmp_path / "twin")
    check_against_twin(own_tiers, packed, tmp_path / "twin", user(image(scene(1)), "What?"), 24)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_vl_moe", "fp8_by_block"),
        pytest.param("qwen3_5_moe", "fp8_by_block", marks=slow),
        pytest.param("glm4v_moe", "fp8_by_channel", marks=slow),
        pytest.param("qwen3_5", "w4a16_asymmetric", marks=slow),
        pytest.param("qwen3_vl", "gptq", marks=slow),
    ],
)
def test_other_formats_match_their_twins_with_the_tower_too(own_tiers, tmp_path, family, name):
    original, twin = tiny_families.write(family, tmp_path / "original"), tmp_path / "twin"
    packed = formats.quantise(
        original, tmp_path / name, *formats.FORMATS[name], twin=twin, layers=formats.WITH_TOWER
    )
    assert has_4_bit_layers(Checkpoint(packed)) == ("fp8" not in name)
    tolerance = FLOAT32_BOUND if "fp8" in name else FOUR_BIT_TOLERANCE
    check_against_twin(own_tiers, packed, twin, user(image(scene(1)), "What?"), 24, tolerance)
    # `tandem verify` gives transformers the quantised files.
    read, expected = (Reference(each).model for each in (packed, twin))
    ids = torch.arange(20)[None]
    assert_close(read(ids).logits, expected(ids).logits)


@slow
@pytest.mark.real_model
def test_the_real_decoder_in_4_bits_matches_its_twin_and_still_sees(own_tiers, tmp_path):
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse([100, 100, 400, 400], "red")
    message = user(image(picture, detail="low"), "Describe the shape and its colour.")
    original = Checkpoint.find(DEFAULT_MODEL).folder
    packed = quantise(original, tmp_path / "awq", 64, twin=tmp_path / "twin")
    reply = check_against_twin(own_tiers, packed, tmp_path / "twin", message, 32)
    assert "red" in reply.text.lower() and "circle" in reply.text.lower()


def test_an_8_bit_cache_holds_more_and_its_results_do_not_depend_on_the_batch(
    tiers, tiny, encoder, cramped
):
    roomy = tiers.server(tiny, encoder, kv_cache_dtype="int8")
    flags = {"max_model_len": 400, "max_num_batched_tokens": 7, "kv_cache_dtype": "int8"}
    narrow = tiers.server(tiny, encoder, kv_cache_gb=0.00011 * 20 / 32, **flags)
    assert narrow.decoder_state().total_blocks == cramped.decoder_state().total_blocks
    check_invariance(roomy, narrow, user(image(scene(4), max_dynamic_patch=4), "What is this?"))


@slow
@pytest.mark.real_model
def test_an_8_bit_cache_seldom_changes_the_real_models_choice(own_tiers):
    model = Checkpoint.find(DEFAULT_MODEL).folder
    server = own_tiers.server(model, own_tiers.start("encoder", model), kv_cache_dtype="int8")
    reference, agreed, total = Reference(model), 0, 0
    for message in (
        user("Write a long story about a lighthouse."),
        user("Explain how a bicycle's gears work."),
        user(image(scene(5), detail="low"), "Describe this image in great detail."),
    ):
        tokens = server.ask(message, max_tokens=100).tokens
        truth = reference.teacher_forced(reference.inputs_for([message]), tokens)
        agreed, total = agreed + sum(map(int.__eq__, tokens, truth)), total + len(tokens)
    print(f"With an 8-bit cache, {agreed} of {total} tokens are float32's choice.")
    assert agreed >= 0.95 * total
