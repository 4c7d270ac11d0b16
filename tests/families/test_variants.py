"""Checkpoints that differ from each family's usual one."""

import pytest
import torch

from tests.families.serving import served
from tests.support import tiny
from tests.support.messages import clip, image, scene, user, video

BRIEF = {"role": "system", "content": "Be brief."}
HF_FORMAT = [name for name in tiny.FAMILIES if name not in tiny.ORIGINAL_INTERNVL]


def test_dynamic_ntk_past_the_trained_length(tmp_path):
    trained = 96
    with served("internlm2", tmp_path, context=2 * trained, max_position_embeddings=trained) as ntk:

        def length_of(text):
            reply = ntk.check(BRIEF, user(image(scene(1)), text))
            return reply["usage"]["prompt_tokens"]

        # They share a prefix, whose keys turn at other frequencies in each.
        assert trained - 12 < length_of("What?") < trained, "the answer must cross the length"
        assert trained < length_of("What?" * 8) < length_of("What?" * 20)
        assert length_of("What?" * 8) > trained
        assert length_of("Why?") < trained


@pytest.mark.slow
@pytest.mark.parametrize("name", HF_FORMAT)
def test_a_checkpoint_as_transformers_5_saves_it(name, tmp_path):
    with served(name, tmp_path, write=tiny.write_twin) as family:
        family.check(user(image(scene(1)), "What is this?"))
        family.check(user(video(clip(frames=73), num_frames=3), "What happens?"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen3_vl", torch.bfloat16), ("internlm2", torch.float16)]
)
def test_weights_stored_in_16_bits(name, dtype, tmp_path):
    with served(name, tmp_path, dtype=dtype) as family:
        family.check(user(image(scene(1)), "What is this?"))
