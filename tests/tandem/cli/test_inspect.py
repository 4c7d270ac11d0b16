import json
import shutil
import subprocess

import pytest
from PIL import Image

from tandem_core.model.checkpoint import DEFAULT_MODEL
from tests.support.media.damaging import zeroed
from tests.support.media.drawing import distance, encoded, film, number_on
from tests.support.messages import image, scene, user, video
from tests.support.models import tiny as tiny_checkpoints
from tests.support.models.published import published
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, Tiers


@pytest.fixture
def inspect(tiny, tmp_path):
    """Runs `tandem inspect` with a model folder that has no weights."""
    model = shutil.copytree(
        tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (tmp_path / "photo.png").write_bytes(encoded(scene(), "PNG"))
    (tmp_path / "clip.mp4").write_bytes(film(40))

    def run(*arguments, **options):
        command = [*TANDEM, "inspect", f"--model={model}", *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=PATIENCE_S, cwd=tmp_path, **options
        )

    return run


def reports(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("flags", "image_options", "video_options", "fields"),
    [
        ([], {}, {}, {}),
        (
            ["--detail=low", "--fps=3", "--start-s=1"],
            {"detail": "low"},
            {"fps": 3, "start_s": 1},
            {},
        ),
        (["--sampling=keyframes"], {}, {"sampling": "keyframes"}, {}),
        (["--sampling=motion"], {}, {"sampling": "motion"}, {}),
        (["--max-media-tokens=150"], {}, {}, {"max_media_tokens": 150}),
    ],
)
def test_its_counts_are_what_a_request_is_charged(
    inspect, server, flags, image_options, video_options, fields
):
    inspected = reports(inspect("photo.png", "clip.mp4", "--json", *flags))
    parts = image(scene(), **image_options), video(film(40), **video_options)
    for report, part in zip(inspected, parts, strict=True):
        [served] = server.ask(user(part), **fields)["media"]
        seen = report | {"width": report["resized_width"], "height": report["resized_height"]}
        assert {key: seen[key] for key in served} == served


def test_saved_frames_are_the_ones_at_the_reported_times(inspect, tmp_path):
    (tmp_path / "other").mkdir()
    scene(1).save(tmp_path / "other" / "photo.png")
    files = "clip.mp4", "photo.png", "other/photo.png"
    movie, *photos = reports(inspect(*files, "--json", "--num-frames=10", "--save-frames=seen"))

    assert (movie["width"], movie["height"], movie["duration_s"]) == (96, 64, 4)
    assert movie["timestamps_s"] == pytest.approx([number / 10 for number in range(2, 40, 4)])
    assert [number_on(Image.open(tmp_path / f)) for f in movie["frames"]] == list(range(2, 40, 4))
    for seed, photo in enumerate(photos):
        [saved] = photo["frames"]
        assert distance(Image.open(tmp_path / saved), scene(seed).resize((256, 192))) < 2


def test_the_table_and_the_sheet_go_on_past_bad_files(inspect, tmp_path):
    (tmp_path / "half.jpg").write_bytes(encoded(scene(), "JPEG")[:2000])
    result = inspect("half.jpg", "missing.png", "photo.png", "clip.mp4", "--sheet=sheet.png")
    _, half, missing, photo, movie, times = result.stdout.splitlines()
    assert result.returncode == 1
    assert "half.jpg" in half and "truncated" in half
    assert "missing.png" in missing and "No such file" in missing
    assert photo.split() == ["image", "320x240", "256x192", "208", "photo.png"]
    assert movie.split() == ["video", "96x64", "4.00", "s", "8", "64x64", "128", "clip.mp4"]
    assert times.split()[:3] == ["at", "0.00,", "0.50,"]
    shown = Image.open(tmp_path / "sheet.png").crop((8, 30, 488, 390))
    assert distance(shown, scene().resize((480, 360))) < 4


def test_it_reads_a_pipe(inspect, tmp_path):
    with subprocess.Popen(["cat", tmp_path / "clip.mp4"], stdout=subprocess.PIPE) as cat:
        [report] = reports(inspect("/dev/stdin", "--json", stdin=cat.stdout))
    assert (report["file"], report["duration_s"]) == ("/dev/stdin", 4)


def test_a_limit_is_adjustable_and_named_with_its_flag(inspect):
    [report] = reports(inspect("clip.mp4", "--json", "--num-frames=-1", "--max-media-frames=39"))
    assert "40 frames" in report["error"] and "--max-media-frames" in report["error"]


def test_it_starts_without_torch(inspect, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {line.rpartition("|")[2].strip() for line in inspect("clip.mp4").stderr.splitlines()}
    assert "av" in imported and not {"torch", "transformers"} & imported


@pytest.fixture(scope="module")
def wide_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    scene(size=(896, 504)).save(folder / "photo.png")
    frames = [Image.new("RGB", (896, 504))] * 50
    (folder / "clip.mp4").write_bytes(film(frames, rate=5, options={"preset": "ultrafast"}))
    return folder / "photo.png", folder / "clip.mp4"


def tokens_for(model, *arguments):
    command = [*TANDEM, "inspect", f"--model={model}", "--json", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result.stdout + result.stderr
    return [report["tokens"] for report in reports(result)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("Qwen2.5-VL-7B-Instruct", [576, 14400]),
        ("GLM-4.1V-9B-Thinking", [576, 14400]),
        slow("derived/GLM-4.5V", [576, 14400]),
        slow("Qwen2-VL-2B-Instruct-AWQ", [576, 14400]),
        slow("Qwen3-VL-4B-Instruct", [448, 11200]),
        slow("Qwen3.5-0.8B", [448, 11200]),
        slow("InternVL2-1B", [768, 12800]),
        slow("InternVL2-2B", [768, 12800]),
    ],
)
def test_published_models_cost_what_their_processors_make_of_896x504(wide_files, name, rows):
    assert tokens_for(published(name), *wide_files, "--num-frames=50") == rows


@pytest.mark.slow
@pytest.mark.real_model
def test_smolvlm2_costs_what_its_processor_makes_of_896x504(wide_files):
    assert tokens_for(DEFAULT_MODEL, *wide_files, "--num-frames=50") == [832, 3200]


@pytest.mark.slow
def test_it_fits_a_video_with_no_option_to_the_context_as_the_server_does(wide_files, tmp_path):
    model, (_, clip) = tiny_checkpoints.write("qwen2_vl", tmp_path / "model"), wide_files
    with Tiers(tmp_path) as tiers:
        server = tiers.server(model, tiers.start("encoder", model), max_model_len=450)
        [served] = server.ask(user(video(clip.read_bytes())), max_tokens=1)["media"]
    assert tokens_for(model, clip, "--max-model-len=450") == [served["tokens"]]
    assert tokens_for(model, clip)[0] > served["tokens"]


def test_damage_that_only_decoding_shows_is_printed_as_a_warning(inspect, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(zeroed(film(40, options={"bf": "0"}), [10], kept=60))
    result = inspect("bad.mp4", "--num-frames=4")
    assert result.returncode == 0
    assert "at 0.50, 2.00, 2.50, 3.50 s" in result.stdout
    assert "Warning: The video is damaged from 1.00 s to 2.00 s." in result.stdout
