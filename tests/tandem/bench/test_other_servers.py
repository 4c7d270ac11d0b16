"""The command against a server that is not Tandem."""

import json
import signal
import socket
import ssl
import subprocess
import sys
import threading

import pytest
import trustme
from PIL import Image

from tests.support.messages import clip, scene
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, eventually
from tests.tandem.bench.fake_server import DONE, FakeServer, answer, chunk, event, usage


def notes(ran):
    return " ".join(ran.results["notes"])


def test_an_unknown_server_is_sent_only_what_openai_takes(bench, fake_server):
    ran = bench(base_url=fake_server.url, api_key="sesame", mix="text,image", detail="low")

    for call in fake_server.calls:
        assert call.path == "/v1/chat/completions"
        assert call.headers["Authorization"] == "Bearer sesame"
    text, picture = sorted(fake_server.bodies, key=lambda body: len(str(body)))
    assert isinstance(text.pop("messages")[0]["content"], str)
    assert text == {
        "model": "other",
        "max_tokens": 4,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    part = picture["messages"][0]["content"][0]["image_url"]
    assert part.pop("url").startswith("data:image/jpeg;base64,") and part == {"detail": "low"}
    assert ran.results["tokens"] == {"prompt": 14, "cached": None, "output": 8}
    assert "sesame" not in ran.output + json.dumps(ran.results)


@pytest.mark.parametrize(
    ("owner", "flags", "is_sent"),
    [
        ("llamacpp", {}, True),
        ("vllm", {"no_ignore_eos": True}, False),
        ("somebody", {"ignore_eos": True}, True),
    ],
)
def test_ignore_eos_goes_where_it_is_known_or_asked_for(bench, fake_server, owner, flags, is_sent):
    fake_server.models[0]["owned_by"] = owner
    bench(base_url=f"{fake_server.url}/v1/", **flags)
    assert fake_server.bodies[0].get("ignore_eos", "absent") == (is_sent or "absent")


def test_tandem_gets_each_media_option_in_the_parts_that_it_applies_to(bench, fake_server):
    fake_server.models[0]["owned_by"] = "tandem"
    for_images = {"detail": "high", "min_dynamic_patch": 1, "max_dynamic_patch": 2}
    for_videos = {"num_frames": 2, "fps": 1, "max_frames": 3, "start_s": 0, "end_s": 1}
    for_videos["sampling"] = "uniform"
    for_both = {"min_pixels": 100, "max_pixels": 10_000}
    flags = for_images | for_videos | for_both | {"background": "0,0,0", "max_media_tokens": 50}
    bench(base_url=fake_server.url, mix="image,video", video_size="32x32", **flags)

    sent = {}
    for body in fake_server.bodies:
        assert body["media_io_kwargs"] == {"image": {"rgba_background_color": [0, 0, 0]}}
        assert body["max_media_tokens"] == 50
        part = body["messages"][0]["content"][0]
        sent[part["type"]] = part[part["type"]]
        del sent[part["type"]]["url"]
    assert sent == {"image_url": for_images | for_both, "video_url": for_videos | for_both}


def test_extra_body_adds_fields_and_takes_them_out(bench, fake_server):
    bench(base_url=fake_server.url, extra_body='{"top_k": 3, "temperature": null}')
    assert fake_server.bodies[0]["top_k"] == 3 and "temperature" not in fake_server.bodies[0]


def test_what_a_server_leaves_out_or_ignores_is_said(bench, fake_server):
    own_timings = event({"choices": [], "timings": {"prompt_ms": 3, "queue_s": 1}})
    fake_server.behaviours = [
        lambda call: call.stream(chunk(content="A"), chunk("stop", content="B"), own_timings),
        lambda call: call.stream(chunk(role="assistant"), chunk("stop"), usage(7, 1), DONE),
    ]
    ran = bench(base_url=fake_server.url, ignore_eos=True)

    assert ran.results["tokens"] == {"prompt": None, "cached": None, "output": 3}
    assert ran.results["times"]["stages"] is None and ran.results["times"]["ttft_s"]["count"] == 1
    for message in ("no usage: 1", "no text", "stopped anyway", "no times by stage"):
        assert message in notes(ran)
    assert "Prompt tokens  not reported" in ran.stdout


def test_every_failure_is_counted_by_its_cause(bench, fake_server, tmp_path):
    busy = json.dumps({"error": {"message": "Slow \x1b[2Jdown", "code": "rate_limit"}})
    fake_server.behaviours = [
        *[lambda call: call.reply(429, busy)] * 2,
        lambda call: call.reply(502, "<html>Bad gateway</html>"),
        lambda call: call.reply(200, '{"choices": [{"message": {"content": "Whole"}}]}'),
        lambda call: call.stream(chunk(content="A")),
        lambda call: call.stream(chunk(content="A"), is_complete=False),
        lambda call: call.stream(chunk(content="A"), event({"error": "Oh"}), DONE),
        answer,
    ]
    fake_server.models = [{"id": r"$\oh$ 模型"}]  # The plot must not parse this as maths.
    ran = bench(base_url=fake_server.url, num_prompts=8, plot=tmp_path / "run.png")

    assert {failure["cause"]: failure["count"] for failure in ran.results["failures"]} == {
        "429 rate_limit": 2,
        "502": 1,
        "bad stream": 1,
        "ended early": 1,
        "connection lost": 1,
        "error in stream": 1,
    }
    assert (ran.results["completed"], ran.results["failed"], len(fake_server.calls)) == (1, 7, 8)
    assert ran.results["tokens"]["output"] == 4
    assert r"2 x 429 rate_limit: Slow \x1b[2Jdown" in ran.stdout
    with Image.open(tmp_path / "run.png") as plot:
        assert (0xC1, 0x27, 0x2D) in {colour for _, colour in plot.convert("RGB").getcolors(10**6)}


def test_a_server_that_hangs_fails_the_run_and_its_results_are_still_written(
    bench, fake_server, monkeypatch
):
    async def no_models(_):
        return []

    # --timeout also applies to listing the models, which must not time out here.
    monkeypatch.setattr("tandem.bench.targets.http_sender.HttpSender.models", no_models)

    def stall(call):
        call.stream(chunk(content="A"), is_complete=False)
        call.hang()

    fake_server.behaviours = [lambda call: call.hang(), stall]
    ran = bench(base_url=fake_server.url, model="any", timeout=1, json=True, status=1)
    assert [(each["cause"], each["count"]) for each in ran.results["failures"]] == [("timeout", 2)]
    assert json.loads(ran.stdout) == ran.results and "No request succeeded" in ran.stderr


def test_an_answer_is_whole_at_done_even_if_the_connection_stays_open(bench, fake_server):
    def linger(call):
        call.stream(chunk(content="A"), DONE, is_complete=False)
        call.hang()

    fake_server.behaviours = [linger]
    assert bench(base_url=fake_server.url, timeout=PATIENCE_S / 2).results["completed"] == 2


def test_at_a_rate_requests_are_sent_though_none_has_been_answered(bench, fake_server):
    everyone = threading.Barrier(12, timeout=PATIENCE_S)
    fake_server.behaviours = [lambda call: (everyone.wait(), answer(call))]
    assert (
        bench(base_url=fake_server.url, num_prompts=12, request_rate=200).results["completed"] == 12
    )


def test_concurrency_is_reached_and_never_passed(bench, fake_server):
    three = threading.Barrier(3, timeout=PATIENCE_S)
    fake_server.behaviours = [lambda call: (three.wait(), answer(call))]
    requests = bench(base_url=fake_server.url, num_prompts=9, max_concurrency=3).results["requests"]
    spans = [(each["start_s"], each["start_s"] + each["e2el_s"]) for each in requests]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 3


def test_warm_ups_are_not_counted_and_one_that_fails_ends_the_run(bench, fake_server):
    assert bench(base_url=fake_server.url, num_warmups=3).results["completed"] == 2
    assert len(fake_server.calls) == 5
    fake_server.behaviours = [lambda call: call.reply(400, '{"error": {"message": "No videos"}}')]
    ran = bench(base_url=fake_server.url, num_warmups=1, status=1)
    assert "(400): No videos" in ran.stderr and len(fake_server.calls) == 6


def test_files_go_in_turn_as_what_their_bytes_are(bench, fake_server, tmp_path):
    files = [tmp_path / name for name in ("really-a-png.jpg", "moving.gif", "clip.mp4")]
    scene().save(files[0], "PNG")
    scene(1).save(files[1], save_all=True, append_images=[scene(2)])
    files[2].write_bytes(clip(frames=2))
    ran = bench(*files, base_url=fake_server.url, num_prompts=6, prompt="What?")

    sent = [body["messages"][0]["content"] for body in fake_server.bodies]
    labels = [(part["type"], part[part["type"]]["url"].split(";")[0]) for part, _ in sent]
    assert sorted(labels) == [
        *[("image_url", "data:image/png")] * 2,
        *[("video_url", "data:image/gif")] * 2,
        *[("video_url", "data:video/mp4")] * 2,
    ]
    assert {text["text"] for _, text in sent} == {"What?"} and "in its caches" in notes(ran)


def test_the_model_must_be_named_unless_the_server_lists_just_one(bench, fake_server):
    fake_server.models = [{"id": "a"}, {"id": "b"}]
    assert "2 models, such as a, b" in bench(base_url=fake_server.url, status=1).stderr
    fake_server.models = None
    assert "name the model with --model" in bench(base_url=fake_server.url, status=1).stderr
    bench(base_url=fake_server.url, model="c")
    assert {body["model"] for body in fake_server.bodies} == {"c"}


def test_a_server_that_is_not_there_is_named(bench):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert f"{url}/v1/ (no connection)" in bench(base_url=url, status=1).stderr


def test_a_certificate_is_checked_against_the_given_authority(bench, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with FakeServer(tls) as fake_server:
        assert "CERTIFICATE_VERIFY_FAILED" in bench(base_url=fake_server.url, status=1).stderr
        assert bench(base_url=fake_server.url, ssl_ca_certs=tmp_path / "ca.pem").results[
            "completed"
        ]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ({"plot": "nowhere/run.png"}, 1, "Cannot write nowhere/run.png"),
        ({"result_filename": "nowhere/run.json"}, 1, "Cannot write nowhere/run.json"),
        ({"plot": "run.txt"}, 1, "must end in"),
        ({"plot": "run.png", "result_filename": "run.png"}, 1, "named twice"),
        ({"mix": "video", "num_frames": 2}, 1, "--num-frames is Tandem's"),
        ({"mix": "audio"}, 2, "not text, image or video"),
        ({"mix": "text=99,video=1"}, 2, "No request would be video"),
        ({"mix": "video", "video_size": "33x32"}, 2, "must be even"),
        ({"detail": "low"}, 2, "--detail needs FILES"),
        ({"mix": "video", "detail": "low"}, 2, "--detail needs image"),
        ({"mix": "image", "fps": 1}, 2, "--fps needs video"),
        ({"mix": "video", "fps": 0}, 1, "fps must be"),
        ({"prompt": "Hi", "input_len": 5}, 2, "--input-len needs no --prompt"),
        ({"request_rate": "nan"}, 2, "not above 0"),
        ({"metric_percentiles": "50,101"}, 2, "from 0 to 100"),
        ({"extra_body": '{"n": 2}'}, 2, "cannot set n"),
        ({"dtype": "float32"}, 2, "the server's to set"),
        ({"server": "HERE"}, 2, "not both"),
        ({"base_url": "HERE"}, 1, "is not a URL"),
        ({"base_url": "http://me:secret@HERE"}, 1, "Use --api-key"),
        ({"base_url": "me:secret@HERE"}, 1, "That is not a URL"),
    ],
)
def test_what_cannot_work_is_refused_before_any_load(
    bench, fake_server, tmp_path, monkeypatch, flags, status, message
):
    monkeypatch.chdir(tmp_path)
    here = fake_server.url.removeprefix("http://")
    flags = {name: str(value).replace("HERE", here) for name, value in flags.items()}
    assert message in bench(**{"base_url": fake_server.url} | flags, status=status).stderr
    assert not fake_server.calls and not list(tmp_path.iterdir())


def test_a_plot_is_refused_over_an_input_or_without_matplotlib(
    bench, fake_server, tmp_path, monkeypatch
):
    scene().save(photo := tmp_path / "photo.png")
    assert "written over" in bench(photo, base_url=fake_server.url, plot=photo, status=1).stderr
    monkeypatch.delitem(sys.modules, "tandem.bench.report.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    ran = bench(base_url=fake_server.url, plot=tmp_path / "run.png", status=1)
    assert "'matplotlib>=" in ran.stderr and not fake_server.calls


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_reports_what_it_has(fake_server, stop):
    fake_server.behaviours = [answer, answer, lambda call: call.hang()]
    flags = [f"--base-url={fake_server.url}", "--num-prompts=5", "--max-concurrency=1", "--json"]
    with subprocess.Popen(
        [*TANDEM, "bench", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore SIGINT, and this process could inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        eventually(lambda: len(fake_server.calls) == 3)
        running.send_signal(stop)
        printed, logged = running.communicate(timeout=PATIENCE_S)

    results = json.loads(printed)
    assert running.returncode == 130 and "Traceback" not in logged
    assert (results["completed"], results["failures"][0]["cause"]) == (1, "interrupted")
    assert "Requests never sent, as the run was stopped: 3." in results["notes"]


def test_only_a_plot_needs_matplotlib():
    check = (
        "import sys, tandem.cli, tandem.bench.run, tandem.bench.report.table; print(*sys.modules)"
    )
    assert b"matplotlib" not in subprocess.check_output([sys.executable, "-c", check])
