"""Checkpoints that differ from each family's usual one."""

import json

import pytest
import torch

from tandem.verify.processors import Processor
from tandem_core.model.checkpoint import Checkpoint
from tests.e2e.families.serving import served
from tests.support.messages import clip, image, scene, user, video
from tests.support.models import tiny

BRIEF = {"role": "system", "content": "Be brief."}
HF_FORMAT = [name for name in tiny.FAMILIES if name not in tiny.ORIGINAL_INTERNVL]


def resaved(name, folder, **options):
    """Saves a model as fine-tunes are saved, with one processor config and a tokenizer.json."""
    checkpoint = Checkpoint(tiny.write_twin(name, folder, **options))
    processor = Processor(checkpoint).transformers
    images = json.loads(processor.image_processor.to_json_string())
    nested = checkpoint.json("processor_config.json") | {
        "image_processor": images,
        "video_processor": checkpoint.json("video_preprocessor_config.json") or images,
    }
    for pattern in ("*processor_config.json", "vocab.*", "merges.*", "*token*", "chat_template.*"):
        for file in folder.glob(pattern):
            file.unlink()
    (folder / "processor_config.json").write_text(json.dumps(nested))
    (folder / "chat_template.jinja").write_text(processor.chat_template)
    processor.tokenizer.save_pretrained(folder)
    return folder


def test_dynamic_ntk_past_the_trained_length(tmp_path):
    trained = 96
    with served("internlm2", tmp_path, context=2 * trained, max_position_embeddings=trained) as ntk:

        def length_of(text):
            reply = ntk.check(BRIEF, user(image(scene(1)), text))
            return reply["usage"]["prompt_tokens"]

        # These prompts share a prefix, but its keys have different RoPE frequencies in each.
        assert trained - 12 < length_of("What?") < trained, "the answer must cross the length"
        assert trained < length_of("What?" * 8) < length_of("What?" * 20)
        assert length_of("What?" * 8) > trained
        assert length_of("Why?") < trained


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keeps_names"),
    [*((name, True) for name in HF_FORMAT), ("qwen2_vl", False), ("internvl_hf", False)],
)
def test_a_checkpoint_as_transformers_5_saves_it(name, keeps_names, tmp_path):
    with served(name, tmp_path, write=resaved, save_original_format=keeps_names) as family:
        family.check(user(image(scene(1)), "What is this?"))
        family.check(user(video(clip(frames=73), num_frames=3), "What happens?"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("qwen3_vl", torch.bfloat16), ("internlm2", torch.float16)]
)
def test_weights_stored_in_16_bits(name, dtype, tmp_path):
    with served(name, tmp_path, dtype=dtype) as family:
        family.check(user(image(scene(1)), "What is this?"))
