"""`reuse_still` through all tiers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import tandem
from tandem.cli import commands
from tandem.client.requests import Request
from tandem_core import contract
from tandem_core.api.media_options import VIDEO, from_names
from tandem_core.v1 import gateway_pb2 as pb
from tests.e2e.serving.test_caches import tower_runs
from tests.e2e.serving.test_damaged_media import DAMAGED
from tests.support.media.drawing import encoded, film
from tests.support.messages import clip, image, sampled, scene, user, video
from tests.support.patience import eventually
from tests.support.tiers.inner_calls import lease

REUSE = {"media_io_kwargs": {"video": {"reuse_still": True}}}


def blinking(frames, seed=0):
    """A fixed camera, with a lamp in a corner that has another colour in each frame."""
    pictures = [scene(seed, (96, 64)) for _ in range(frames)]
    for number, picture in enumerate(pictures):
        picture.paste([(255, 0, 0), (0, 255, 0), (0, 0, 255)][number % 3], (0, 0, 16, 16))
    return film(pictures, rate=2, options={"qp": "0"})


def share(reply):
    return reply["media"][0]["computed_share"]


def test_identical_frames_get_the_exact_rows_and_run_once(server):
    part = sampled([encoded(scene(70), "JPEG")] * 5)
    options = {"media_io_kwargs": {"video": {"reuse_still": True, "reuse_threshold": 0}}}
    runs, reply = tower_runs(server, lambda: server.ask(user(part), logprobs=True, **options))
    exact = server.ask(user(part), logprobs=True, cache_salt="exact")
    assert (runs, share(reply), share(exact)) == (1, 0.2, None) and reply.bits == exact.bits


def test_a_moving_camera_has_the_exact_paths_handles(server):
    part = video(film([scene(71), *(scene(71).point(lambda v, n=n: v * n % 256) for n in (3, 7))]))
    exact = server.ask(user(part), logprobs=True)
    runs, reply = tower_runs(server, lambda: server.ask(user(part), logprobs=True, **REUSE))
    assert (runs, share(reply)) == (0, 1) and reply.bits == exact.bits


def test_bits_and_the_share_are_the_same_cold_cached_and_under_load(server):
    message = user("Describe the picture. " * 5, video(blinking(20), num_frames=-1))

    def ask(salt):
        reply = server.ask(message, logprobs=True, cache_salt=salt, **REUSE)
        return reply.bits, share(reply)

    cold = ask("cold")
    assert 0.1 < cold[1] < 0.5
    assert tower_runs(server, lambda: ask("cold")) == (0, cold)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, "abcc")) == [cold] * 4
    exact = server.ask(message, logprobs=True, cache_salt="cold")
    assert exact.bits != cold[0], "the exact path must not get approximate rows from a cache"


def test_a_partly_cached_chain_is_replayed_on_another_encoder(server, tiers, tiny):
    # Its cache holds three frames, and the decoder's prefix cache is no help behind another text.
    size = contract.bytes_of(spans(server, blinking(8))[0].shape)
    small = tiers.start("encoder", tiny, embedding_cache_gb=3.5 * size / contract.GB)
    other, part = tiers.server(tiny, small), video(blinking(8), reuse_still=True)
    for text, expected_runs in (("First", 8), ("Second", 5)):
        wanted = server.ask(user(text, part), logprobs=True)
        runs, reply = tower_runs(other, lambda t=text: other.ask(user(t, part), logprobs=True))
        assert (runs, reply.bits) == (expected_runs, wanted.bits)


def spans(server, data, **options):
    item = pb.Media(data=data, kind=VIDEO, options=from_names({"reuse_still": True, **options}))
    with lease(server, [item]) as (plan, _):
        return contract.spans_of(plan.layouts[0])


def test_overlapping_windows_share_the_chains_between_fixed_times(server):
    data = blinking(40)
    first, second = (
        [span.handle for span in spans(server, data, fps=2, start_s=start, end_s=start + 17)]
        for start in (0, 3)
    )
    assert first[16:32] == second[10:26] and len(set(first) & set(second)) == 16


def test_damage_that_the_comparison_finds_is_avoided(server):
    [report] = server.ask(user(video(DAMAGED, num_frames=4)), **REUSE)["media"]
    assert report["timestamps_s"] == [0.5, 2, 2.5, 3.5] and report["computed_share"]


def test_an_item_overrides_the_servers_default_and_bad_options_are_named(server, tiers):
    gateway = tiers.gateway(server, media_io_kwargs=json.dumps(REUSE["media_io_kwargs"]))
    parts = video(clip()), video(clip(), reuse_still=False), image(scene())
    counted = gateway.http.post("/tokenize", json={"messages": [user(*parts)]}).json()
    assert [item["computed_share"] is None for item in counted["media"]] == [False, True, True]
    assert "needs reuse_still" in str(server.refusal(user(video(clip(), reuse_threshold=3))))
    assert "0 or more" in str(server.refusal(user(video(clip(), reuse_threshold=-1)), **REUSE))


def test_a_servers_threshold_is_for_the_requests_that_ask_for_reuse(server, tiers):
    gateway = tiers.gateway(server, media_io_kwargs='{"video": {"reuse_threshold": 255}}')
    assert share(gateway.ask(user(video(blinking(4))))) is None
    assert share(gateway.ask(user(video(blinking(4))), **REUSE)) == 0.25
    assert "needs reuse_still" in str(gateway.refusal(user(video(clip(), reuse_threshold=3))))


def as_an_older_encoder(replies):
    for reply in replies:
        for layout in reply.plan.layouts:
            layout.ClearField("computed_share")
        yield reply


def test_an_older_encoder_is_passed_over_or_named(meddled, tiers, server):
    old, meddler = meddled
    meddler.on_encode = as_an_older_encoder
    assert "too old to take reuse_still" in str(old.refusal(user(video(clip())), **REUSE))

    newer = tiers.start("encoder", server.model)
    mixed = tiers.gateway(server, encoder=f"{meddler.address},{newer.address}")
    eventually(lambda: mixed.http.get("/ready").json()["encoders"] == 2)
    for salt in "abcdefgh":  # The salt changes which encoder is tried first.
        body = {"messages": [user(video(clip()))], "cache_salt": salt, **REUSE}
        assert share(mixed.http.post("/tokenize", json=body).json())


def test_the_client_notices_a_gateway_that_drops_the_option():
    older = pb.ChatResponse(started=pb.Started(media=[{"kind": "MEDIA_KIND_VIDEO"}]))
    options = {"reuse_still": True}
    Request("?", [tandem.Media(b"", reuse_still=False)], options).check_options_were_used(older)
    with pytest.raises(tandem.InvalidRequest, match="too old to take reuse_still"):
        Request("?", [b""], options).check_options_were_used(older)


def test_ask_inspect_bench_and_batch_take_the_option(server, tiny, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (file := folder / "a.mp4").write_bytes(blinking(4))
    address, output = f"--server={server.tiers[0].address}", tmp_path / "out.jsonl"

    def run(*words):
        return CliRunner().invoke(commands, list(map(str, words)))

    inspected = run("inspect", file, "--reuse-still", f"--model={tiny}", "--json")
    planned = json.loads(inspected.stdout)["computed_share"]
    ask = "ask", "?", file, address, "--max-tokens=1"
    assert f"{planned:.0%} computed" in run(*ask, "--reuse-still").stderr
    assert "tokens" in (exact := run(*ask, "--no-reuse-still").stderr) and "computed" not in exact
    load = "--num-prompts=1", "--num-warmups=0", "--output-len=1", f"--base-url={server.url}"
    assert run("bench", file, "--reuse-still", *load).exit_code == 0

    batch = "batch", folder, f"--output={output}", "--prompt=?", "--max-tokens=1", address
    assert run(*batch, "--reuse-still").exit_code == 0
    assert json.loads(output.read_text())["computed_share"] == planned
    assert "--reuse-still was true and is now not set" in run(*batch).stderr
