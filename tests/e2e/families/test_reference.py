"""Tests the parts of the reference that do more than call transformers."""

import io

import pytest
import torch
from PIL import Image

from tandem.verify import media
from tandem.verify.processors import Processor, Turn
from tandem_core.errors import StartupError
from tandem_core.model.checkpoint import Checkpoint
from tests.support.media.drawing import film, number_on
from tests.support.messages import clip, image, scene, user
from tests.support.models import tiny
from tests.support.models.published import published
from tests.support.models.reference import Reference


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_it_matches_the_model_that_the_checkpoint_was_saved_from(name, tmp_path):
    """The reference reads the published layout, and converts 16-bit layers as they run."""
    reference = Reference(tiny.write(name, tmp_path, dtype=torch.bfloat16))
    reply = {"media": [{}], "prompt_token_ids": [7, 8, 9]}
    inputs = reference.inputs_for([user(image(scene(1)), "What is this?")], reply)
    with torch.no_grad():
        expected = tiny.twin(name, dtype=torch.bfloat16)(**inputs).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(reference.logprobs(inputs, [0])[0], expected)


@pytest.mark.parametrize(
    ("name", "overrides"), [("qwen2_vl", {}), ("internlm2", {"max_position_embeddings": 64})]
)
def test_teacher_forcing_equals_generating(name, overrides, tmp_path):
    reference = Reference(tiny.write(name, tmp_path, **overrides))
    reply = {"media": [{}], "prompt_token_ids": [7, 8, 9]}
    with_image = reference.inputs_for([user(image(scene(1)), "What is this?")], reply)
    text = reference.inputs_for([user("Hello")], reply)
    for inputs in (with_image, text, with_image):
        tokens, expected = reference.generate(inputs, 12)
        reference.logprobs(with_image, [7] * 30)  # This must not affect the next call.
        torch.testing.assert_close(reference.logprobs(inputs, tokens), expected, atol=1e-4, rtol=0)


def test_frames_are_found_by_time_when_the_rate_varies_and_the_start_is_late():
    data = film(4, ticks=[5, 6, 15, 40])
    found = media.read_clip(io.BytesIO(data), [0.1, 1.0, 3.5])
    assert list(map(number_on, found.frames)) == [1, 2, 3]
    assert found.metadata.timestamps == pytest.approx([0.1, 1.0, 3.5], abs=1e-5)
    with pytest.raises(ValueError, match=r"no frame at 0\.500 s"):
        media.read_clip(io.BytesIO(data), [0.5])


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("Qwen2-VL-2B-Instruct-AWQ", 576),
        ("Qwen2.5-VL-7B-Instruct", 576),
        ("Qwen3-VL-4B-Instruct", 448),
    ],
)
def test_it_reads_published_processor_files(name, rows):
    checkpoint = Checkpoint(published(name))
    frames = media.read_clip(io.BytesIO(clip(frames=3, size=(896, 504))), [0, 0.1, 0.2])
    turns = [Turn("user", [Image.new("RGB", (896, 504)), frames, "Hi"])]
    ids = Processor(checkpoint)(turns)["input_ids"][0].tolist()
    counts = [ids.count(checkpoint.config[f"{kind}_token_id"]) for kind in ("image", "video")]
    assert counts == [rows, 2 * rows]


def test_it_refuses_an_internvl_that_transformers_does_not_support(tmp_path):
    config = tiny.write("yi", tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"v2"', '"v1"'))
    with pytest.raises(StartupError, match="ps_version v2"):
        Reference(tmp_path)
