"""`tandem verify` passes a correct server, and fails an incorrect one."""

import re
import subprocess
from fractions import Fraction

import numpy as np
import pytest
from click.testing import CliRunner

from tandem.cli import commands
from tandem.verify.media import server_only_steps
from tests.support.media.drawing import encoded, film
from tests.support.messages import clip, scene
from tests.support.models import awq, tiny_model
from tests.support.models import tiny as families
from tests.support.tiers.cluster import TANDEM, Tiers
from tests.support.tiers.meddler import Meddler

DEFAULT_CASES = ["text", "image wide.png", "two images", "video clip.mp4", "second turn"]


def verify(server, *arguments, model=None):
    words = ["verify", model or server.model, *arguments, "--server", server.tiers[0].address]
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)


def results(output):
    return dict(re.findall(r"^(.+?)  +\d+ .*  (ok|DIFFERS: .*)$", output, re.MULTILINE))


@pytest.fixture(scope="module")
def _float32_server(tiers, tiny):
    encoder = tiers.start("encoder", tiny, dtype="float32")
    with Meddler(encoder) as meddler:
        yield tiers.server(tiny, encoder, through=meddler.address, dtype="float32"), meddler


@pytest.fixture
def float32_server(_float32_server):
    yield _float32_server
    _float32_server[1].behave()


def test_a_correct_server_passes_on_the_files_that_are_given(float32_server, tmp_path):
    rotated = scene(1, (200, 120)).convert("RGBA")
    rotated.paste((0, 0, 0, 0), (0, 0, 50, 50))
    exif = rotated.getexif()
    exif[0x0112] = 6
    (photo := tmp_path / "photo").write_bytes(encoded(rotated, "PNG", exif=exif))
    (video := tmp_path / "film").write_bytes(clip(frames=70, rate=1))
    result = verify(float32_server[0], video, photo)
    cases = ["text", "image photo", "two images", "video film", "second turn"]
    assert results(result.stdout) == dict.fromkeys(cases, "ok")
    assert "Served in float32" in result.stdout
    assert result.exit_code == 0


def test_a_video_that_only_the_server_converts_gets_the_reason(float32_server, tmp_path):
    (video := tmp_path / "tv").write_bytes(film(6, options={"x264-params": "tff=1"}))
    result = verify(float32_server[0], video, "--max-tokens=2")
    assert results(result.stdout)["video tv"].startswith("DIFFERS")
    assert re.findall(r"'(.+)' may differ only .+: (.+?)\.", result.stdout) == [
        ("video tv", "deinterlace")
    ]


@pytest.mark.parametrize(
    ("tags", "steps"),
    [
        ({}, []),
        ({"color_trc": 16, "color_primaries": 9}, ["tone map"]),
        ({"sample_aspect_ratio": Fraction(4, 3)}, ["square pixels"]),
    ],
)
def test_the_steps_that_the_reference_omits_are_named(tmp_path, tags, steps):
    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    (video := tmp_path / "film").write_bytes(film(2, prepare=tag))
    assert server_only_steps(video) == steps


def test_embeddings_that_are_off_by_a_hundredth_fail(float32_server):
    def shifted(replies):
        for reply in replies:
            if reply.HasField("data"):
                reply.data = (np.frombuffer(reply.data, np.float32) + np.float32(0.01)).tobytes()
            yield reply

    server, meddler = float32_server
    meddler.on_fetch = shifted
    result = verify(server)
    text, *with_media = results(result.stdout).values()
    assert text == "ok"
    for line in with_media:
        assert re.fullmatch(r"DIFFERS: at answer token \d+, id \d+ has logprob .+", line)
    assert "4 of 5 cases differ." in result.stdout
    assert result.exit_code == 1


def test_a_prompt_with_one_wrong_token_fails(float32_server):
    def misspelled(replies):
        for reply in replies:
            for segment in (each for layout in reply.plan.layouts for each in layout.segments):
                if "Frame from" in segment.text:
                    segment.text = segment.text.replace("00:03", "00:04")
            yield reply

    server, meddler = float32_server
    meddler.on_encode = misspelled
    result = verify(server)
    assert results(result.stdout)["video clip.mp4"].startswith("DIFFERS: prompt token")
    assert result.exit_code == 1


def test_16_bits_get_the_wider_bound(server):
    result = verify(server)
    assert results(result.stdout) == dict.fromkeys(DEFAULT_CASES, "ok")
    assert "Served in bfloat16" in result.stdout
    assert "For a tight one: --dtype float32" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm4v_moe", "qwen3_vl_moe"])
def test_experts_in_16_bits_pass_until_the_embeddings_are_wrong(name, tmp_path):
    def blanked(replies):
        for reply in replies:
            if reply.HasField("data"):
                reply.data = bytes(len(reply.data))
            yield reply

    model = families.write(name, tmp_path / "model")
    with Tiers(tmp_path) as tiers, Meddler(encoder := tiers.start("encoder", model)) as meddler:
        server = tiers.server(model, encoder, through=meddler.address)
        assert results(verify(server).stdout) == dict.fromkeys(DEFAULT_CASES, "ok")
        meddler.on_fetch = blanked
        assert "4 of 5 cases differ." in verify(server).stdout


def test_a_server_of_another_model_is_refused(server, tmp_path):
    result = verify(server, model=tiny_model.write(tmp_path, seed=1))
    assert "does not serve the model in" in result.stderr
    assert result.exit_code == 1


def test_a_file_that_is_not_media_is_named(server, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Not a picture.")
    result = verify(server, notes)
    assert "notes.txt" in result.stderr
    assert result.exit_code == 1


@pytest.mark.slow
def test_it_starts_its_own_tiers_and_says_what_it_could_not_check(tmp_path):
    model = awq.quantise(families.write("internlm2", tmp_path / "plain"), tmp_path / "packed")
    command = [
        *TANDEM,
        "verify",
        model,
        "--dtype=float32",
        "--kernels=torch",
        "--max-model-len=1024",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert results(result.stdout) == dict.fromkeys(DEFAULT_CASES, "ok")
    assert "within 0.001." in result.stdout
    assert "Not checked: the prompt's format" in result.stdout
    assert "Not checked: how quantised weights are unpacked" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "glm4v", "glm4v_moe", "internvl_hf"])
def test_awq_checkpoints_pass(name, tmp_path):
    model = awq.quantise(families.write(name, tmp_path / "plain"), tmp_path / "packed")
    with Tiers(tmp_path) as tiers:
        encoder = tiers.start("encoder", model, dtype="float32")
        result = verify(tiers.server(model, encoder, dtype="float32"))
    assert results(result.stdout) == dict.fromkeys(DEFAULT_CASES, "ok")
