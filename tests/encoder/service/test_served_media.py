"""Images and videos for Qwen and GLM, through all three tiers."""

import functools
import re
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from tandem_core.model.checkpoint import Checkpoint
from tandem_core.text.tokenizer import Tokenizer
from tests.support.media.documents import document
from tests.support.media.drawing import encoded, film
from tests.support.messages import clip, data_url, image, scene, user, video
from tests.support.models.published import published
from tests.support.tiers.cluster import Tiers
from tests.support.tiers.inner_calls import completion, lease

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    with Tiers(tmp_path_factory.mktemp("logs")) as tiers:

        @functools.cache
        def start(folder, max_model_len=2048, **flags):
            encoder = tiers.start("encoder", folder, **flags)
            return tiers.server(folder, encoder, max_model_len=max_model_len, **flags)

        yield start


@pytest.fixture
def ask(serve, written):
    def ask(name, *parts, **fields):
        checkpoint = written(name)
        reply = serve(checkpoint.folder).ask(user(*parts), max_tokens=2, **fields)
        return reply, prompt_of(reply, checkpoint)

    return ask


def prompt_of(reply, checkpoint):
    """The prompt's text, with each run of placeholders replaced by its length."""
    prompt = Tokenizer(checkpoint).decode(reply["prompt_token_ids"], skip_special_tokens=False)
    return re.sub(r"(<\|(image|\w+_pad)\|>)+", lambda run: f"[{run[0].count('<')}]", prompt)


def runs_in(prompt):
    return [int(rows) for rows in re.findall(r"\[(\d+)\]", prompt)]


def seconds_in(prompt):
    return [float(time) for time in re.findall(r"<([\d.]+) seconds>", prompt)]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("frames", "options", "taken", "pairs"),
    [(3, {}, 3, 2), (20, {"num_frames": 5}, 5, 3), (4, {"fps": 1}, 1, 1), (1, {}, 1, 1)],
)
def test_an_odd_or_tiny_clip_is_filled_to_whole_pairs(ask, name, frames, options, taken, pairs):
    reply, prompt = ask(name, video(clip(frames=frames), **options))
    [seen] = reply["media"]
    assert len(seen["timestamps_s"]) == taken
    assert sum(runs_in(prompt)) == seen["tokens"] == pairs * 6


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "glm4v", "internvl_hf", "internlm2"])
def test_the_pages_of_a_document_are_images_in_every_family(ask, name):
    pages = [scene(1, (160, 120)), scene(2, (64, 200))]
    whole, _ = ask(name, "See", image(document(pages, "TIFF")), "?", cache_salt="whole")
    apart, _ = ask(name, "See", *map(image, pages), "?")
    assert (whole["prompt_token_ids"], whole.bits) == (apart["prompt_token_ids"], apart.bits)


def test_qwen3_writes_a_source_time_for_each_pair_at_any_rate(ask):
    ten_seconds = film(300, rate=30)
    reply, prompt = ask("qwen3_vl", video(ten_seconds, num_frames=8))
    assert len(reply["media"][0]["timestamps_s"]) == 8
    assert seconds_in(prompt) == pytest.approx([1.25, 3.75, 6.25, 8.75], abs=0.09)
    assert seconds_in(ask("qwen3_vl", video(ten_seconds, fps=1))[1]) == [0.5, 2.5, 4.5, 6.5, 8.5]
    twice = seconds_in(ask("qwen3_vl", video(ten_seconds, fps=2))[1])
    assert twice == pytest.approx([second + 0.25 for second in range(10)], abs=0.051)


@pytest.mark.parametrize(
    ("frames", "rate", "options", "pairs"),
    [
        (50, 5, {"num_frames": 50}, 25),
        (50, 5, {}, 10),
        (33, 30, {"fps": 6}, 4),
        (7, 1, {"fps": -1}, 4),
        (1, 24, {}, 1),
    ],
)
def test_glm_has_a_placeholder_for_each_row_at_any_length_and_rate(
    ask, frames, rate, options, pairs
):
    for _ in range(2):
        reply, prompt = ask("glm4v", video(film(frames, rate=rate), **options))
        [seen] = reply["media"]
        assert runs_in(prompt) == [seen["width"] * seen["height"] // 28**2] * pairs
        assert reply["usage"]["prompt_tokens_details"]["video_tokens"] == sum(runs_in(prompt))


def test_the_same_frames_at_another_rate_share_their_rows_but_not_their_positions(serve, written):
    server = serve(written("qwen2_5_vl").folder)
    frames = [data_url(encoded(scene(seed, (168, 112)), "JPEG")).split(",")[1] for seed in range(6)]
    url = f"data:video/jpeg;base64,{','.join(frames)}"

    def at(fps):
        return user({"type": "video_url", "video_url": {"url": url, "fps": fps}})

    first = server.ask(at(2), logprobs=True)
    before = server.encoder_state().encoded_units
    slower = server.ask(at(0.5), logprobs=True)
    assert server.encoder_state().encoded_units == before
    assert slower["prompt_token_ids"] == first["prompt_token_ids"] and slower.bits != first.bits
    assert slower.cached_tokens < server.ask(at(2)).cached_tokens
    assert slower.bits == server.ask(at(0.5), logprobs=True, cache_salt="cold").bits


def test_a_template_can_write_its_own_text_around_media(serve, written, tmp_path):
    folder = shutil.copytree(written("qwen2_5_vl").folder, tmp_path / "model")
    shutil.copy(published("Qwen2.5-VL-7B-Instruct/chat_template.json"), folder)
    message = user(image(scene(size=(56, 56))), video(clip(frames=2)), image(scene(1, (56, 56))))
    reply = serve(folder).ask(message, chat_template_kwargs={"add_vision_id": True})
    bare = re.sub(r"<\|vision_\w+\|>", "", prompt_of(reply, Checkpoint(folder)))
    assert "Picture 1: [4]Video 1: [6]Picture 2: [4]" in bare


def test_a_sliver_and_an_option_for_tiles_are_the_callers_faults(serve, written):
    server = serve(written("qwen2_5_vl").folder)
    assert "200 times" in server.refusal(user(image(scene(size=(804, 4)))))["message"]
    assert server.refusal(user(image(scene(), max_dynamic_patch=2)))["param"] == "max_dynamic_patch"


def test_a_video_with_no_option_makes_room_for_the_text_and_the_answer(serve, written):
    server = serve(written("qwen2_5_vl").folder, max_model_len=600)
    long = film([scene(seed, (224, 168)) for seed in range(32)], rate=2)  # 16 pairs of 48 rows.

    def rows(*parts, **fields):
        return server.ask(user(*parts), **fields)["media"][0]["tokens"]

    roomy = rows(video(long), max_tokens=1)
    assert roomy == 16 * 6 * 4  # At 7x5, it would leave less than an eighth.
    assert rows(video(long), max_tokens=250) < roomy
    assert rows(video(long), "x y z " * 50, max_tokens=1) < roomy
    refusal = server.refusal(user(video(long, num_frames=32)))
    assert refusal["code"] == "context_length_exceeded" and "768" in refusal["message"]


def test_a_picture_that_overflows_a_float16_tower_fails_alone(serve, written, tmp_path):
    folder = shutil.copytree(written("qwen2_5_vl").folder, tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        if (weight := tensors.get("visual.patch_embed.proj.weight")) is not None:
            weight[0] = 50  # Over 1,176 levels of white, that is past 65,504.
            save_file(tensors, file)
    white, grey = (image(Image.new("RGB", (56, 56), colour)) for colour in ("white", "#777"))

    server = serve(folder, dtype="float16", kernels="torch")
    before = server.ask(user(grey), logprobs=True)
    message = server.refusal(user(grey, white), status=500)["message"]
    assert re.search(r"content\[1\].*float16.*--dtype bfloat16", message)
    assert server.ask(user(grey), cache_salt="again").tokens == before.tokens
    assert serve(folder, dtype="bfloat16").ask(user(white)).tokens


def test_a_whole_picture_counts_in_the_queue_by_its_size(serve, written):
    server = serve(written("qwen2_5_vl").folder)
    [part] = completion(user(image(scene(size=(840, 840)), max_pixels=10**6))).messages[0].parts
    with lease(server, [part.media]):
        assert server.encoder_state().queued_units == 4  # 900 tokens.
