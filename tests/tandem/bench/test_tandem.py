"""The command against the tiny model, over gRPC and over HTTP."""

import json
import subprocess
import threading

import pytest
from PIL import Image

import tandem
from tests.support.messages import scene
from tests.support.tiers.cluster import PATIENCE_S, TANDEM, eventually

SMALL = {"image_size": "96x64", "video_size": "64x48", "video_seconds": 1}


@pytest.fixture(params=["grpc", "http"])
def protocol_flags(request, server):
    if request.param == "grpc":
        return {"server": server.tiers[0].address}
    return {"base_url": server.url}


def test_a_mixed_load_is_reported_by_kind_with_its_stages(bench, protocol_flags):
    ran = bench(**protocol_flags, **SMALL, mix="text=2,image,video", num_prompts=8, output_len=9)
    results = ran.results

    assert results["planned"] == {"text": 4, "image": 2, "video": 2}
    assert (results["completed"], results["failed"]) == (8, 0)
    assert results["tokens"]["output"] == 72 and results["tokens"]["cached"] == 0
    for kind, times in results["times_by_kind"].items():
        assert times["e2el_s"]["count"] == results["planned"][kind]
        assert (times["stages"]["tower_s"]["max"] > 0) == (kind != "text")
    for request in results["requests"]:
        # The gateway's clock starts after this command's, and stops before it.
        assert request["timings"]["first_token_s"] - 1e-4 <= request["ttft_s"] <= request["e2el_s"]
    assert all(row in ran.stdout for row in ("all (8)", "video (2)", "between tokens", "  tower"))


def test_a_users_file_hits_the_caches_only_when_asked_to(bench, protocol_flags, tmp_path):
    scene(seed=1010).save(photo := tmp_path / "photo.png")
    repeated = {"prompt": "What is it?", "num_warmups": 1, **protocol_flags}
    cold, warm = (bench(photo, **repeated, **more).results for more in ({}, {"use_caches": True}))
    assert cold["tokens"]["cached"] == 0
    assert all(request["timings"]["tower_s"] for request in cold["requests"])
    assert all(request["cached_tokens"] for request in warm["requests"])


def test_media_options_reach_the_model_alike_over_grpc_and_http(bench, server):
    def prompt_tokens(**flags):
        ran = bench(**SMALL, mix="image,video", seed=5, **flags)
        return {request["kind"]: request["prompt_tokens"] for request in ran.results["requests"]}

    fewer = {"detail": "low", "num_frames": 1, "background": "0,0,0"}
    usual, over_http = (prompt_tokens(base_url=server.url, **more) for more in ({}, fewer))
    assert over_http["image"] < usual["image"] and over_http["video"] < usual["video"]
    assert prompt_tokens(server=server.tiers[0].address, **fewer) == over_http


def test_a_refusal_has_the_same_cause_over_grpc_and_http(bench, protocol_flags):
    ran = bench(**protocol_flags, output_len=10**7, status=1)
    [failure] = ran.results["failures"]
    assert (failure["cause"], failure["count"]) == ("400 context_length_exceeded", 2)


def test_a_request_past_its_timeout_fails_and_leaves_nothing_held(bench, meddled, monkeypatch):
    # --timeout also applies to DescribeModel, which must not time out here.
    describe = tandem.AsyncClient.describe
    monkeypatch.setattr(tandem.AsyncClient, "describe", lambda client, **_: describe(client))
    server, meddler = meddled
    released = threading.Event()
    meddler.on_fetch = lambda replies: replies if released.wait(PATIENCE_S) else ()
    ran = bench(server=server.tiers[0].address, mix="image", timeout=1, status=1)
    eventually(server.tiers[2].holds_nothing)
    released.set()
    assert [(each["cause"], each["count"]) for each in ran.results["failures"]] == [("timeout", 2)]


def test_a_field_that_the_client_lacks_is_refused_before_a_model_loads(bench, tmp_path):
    ran = bench(model=tmp_path / "no-model", extra_body='{"top_kk": 1}', status=1)
    assert "Did you mean top_k?" in ran.stderr


@pytest.mark.slow
def test_without_a_server_it_starts_the_tiers(tiny, tmp_path):
    flags = [f"--model={tiny}", "--api-key=sesame", "--num-prompts=3", "--output-len=5", "--json"]
    ran = subprocess.run(
        [*TANDEM, "bench", *flags, f"--plot={tmp_path / 'run.png'}"],
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["tokens"]["output"] == 15
    with Image.open(tmp_path / "run.png") as plot:
        assert (0x00, 0x72, 0xB2) in {colour for _, colour in plot.convert("RGB").getcolors(10**6)}
